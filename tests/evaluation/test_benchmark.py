"""That the benchmark runs and reports rightly. How fast anything is belongs to the benchmark itself."""

import math
import re
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from transformers import Mamba2Config, Mamba2ForCausalLM

from evaluation.benchmark import __main__ as benchmark
from evaluation.benchmark import contenders, gguf_files, inference, llama_cpp, memory_limit, models, report
from evaluation.benchmark.cases import CASES
from evaluation.benchmark.measuring import Case, measure
from evaluation.benchmark.report import races
from evaluation.readme import results_table
from evaluation.records import RESULTS, read_rows, write_rows
from evaluation.study.decode_profile import PreallocatedCache, profile_gpt2
from evaluation.timing import SelfTimed, default_device
from tricore_hf.train.record import commit

NAMES = ["tricore", "reference", "gpt2", "mamba2"]
TINY = contenders.Shape(2, 5, width=64)
TINY_SIZE = models.Size("tiny", "text_cpu", 300, changes=(("hidden_size", 32), ("num_hidden_layers", 1)))
CPU = torch.device("cpu")


@pytest.mark.parametrize("build", [contenders.training_step, contenders.prefill])
def test_every_contender_gets_a_row(build):
    rows = measure(Case("any", partial(build, TINY, NAMES)), default_device(), budget=0)
    assert [row["contender"] for row in rows] == NAMES
    assert all(0 < row["p20"] <= row["median"] <= row["p80"] for row in rows)


def test_generate_is_timed_on_the_stated_number_of_tokens():
    for call in contenders.generate(2, 7, default_device()).values():
        assert call().shape == call().shape == (2, 8 + contenders.NEW_TOKENS)


def test_gpt2s_preallocated_cache_gives_its_own_tokens():
    model, ids = profile_gpt2(20, CPU), torch.randint(256, (2, 6))
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    cache = PreallocatedCache(model.config, 2, 5, 5, CPU)
    with torch.no_grad():
        for buffer, layer in zip(cache.buffer, model(ids[:, :5]).past_key_values.layers, strict=True):
            buffer[..., :5, :] = torch.stack([layer.keys, layer.values])
    expected = model.generate(ids, **settings).logits
    for _ in range(2):
        torch.testing.assert_close(model.generate(ids, **settings, **cache.rewound()).logits, expected)


def test_the_fastest_form_of_the_fastest_baseline_comes_first():
    medians = {"tricore": 2, "reference": 20, "gpt2": 8, "gpt2, compiled": 6}
    rows = [{"case": CASES["cpu"][0].name, "contender": name, "median": x} for name, x in medians.items()]
    (race,) = races("cpu", rows)
    assert [(peer, race.ratio(peer)) for peer in race.peers] == [("gpt2", 3), ("reference", 10)]


def test_the_blocks_are_those_that_the_cases_name():
    plain, text = (contenders._recipe_and_model(x, TINY)[1].config for x in ("tricore", "tricore, text block"))
    assert (plain.max_loops, plain.lookback, plain.gated_mlp, plain.tie_word_embeddings) == (2, False, False, False)
    assert (text.max_loops, text.lookback, text.gated_mlp, text.hidden_size) == (0, True, True, TINY.width)


def test_a_case_replaces_only_its_own_rows(tmp_path, monkeypatch):
    kind = default_device().type
    name, path = CASES[kind][0].name, tmp_path / f"benchmark-{kind}.jsonl"
    others = [row for row in read_rows(RESULTS / path.name) if row["case"] != name]
    write_rows(path, [others[0] | {"case": name}, *others])
    monkeypatch.setitem(CASES, kind, [Case(name, partial(contenders.prefill, TINY, ["tricore", "gpt2"]))])
    benchmark.main(tmp_path, only=name[-10:], budget=0)
    *kept, ours, theirs = read_rows(path)
    assert kept == others
    assert (ours["contender"], theirs["contender"], ours["commit"]) == ("tricore", "gpt2", commit())
    assert f"**{theirs['median'] / ours['median']:.2f}×**" in (tmp_path / "performance.md").read_text()


@pytest.mark.parametrize(("runs", "median"), [("once", 1), ("brief", 3)])
def test_a_call_that_times_itself_is_believed_and_not_warmed_up(runs, median):
    calls = {"tricore": SelfTimed(iter([2.0, 4.0, 6.0, 8.0]).__next__)}
    (row,) = measure(Case("any", lambda _: calls, steps=2, runs=runs), CPU, budget=100)
    assert (row["first_call"], row["median"], row["peak_bytes"]) == (2, median, None)


@pytest.mark.parametrize(
    "build",
    [
        partial(inference.generate, TINY_SIZE, "bf16", 3, 5, 4),
        partial(inference.stream_generate, TINY_SIZE, 5),
        partial(inference.pipeline, TINY_SIZE),
    ],
    ids=["generate", "stream.generate", "pipeline"],
)
def test_every_form_decodes_the_stated_number_of_tokens(build, monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    monkeypatch.setattr(models.Size, "steps", 4)
    calls, threads, modules = build(CPU), torch.get_num_threads(), []
    assert list(calls) == ["tricore", "gpt2", "gpt2, 1 thread"]
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: modules.append(module)):
        for call in [*calls.values()] * 2:
            modules.clear()
            call()
            assert sum(getattr(x, "out_features", 0) == TINY_SIZE.vocab_size for x in modules) == 4
    assert torch.get_num_threads() == threads


def test_both_models_score_the_whole_row(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    monkeypatch.setattr(inference, "WINDOW", 4)
    monkeypatch.setattr(inference, "_ids", lambda *_: torch.arange(20)[None])
    ours, *theirs = inference.long_row(TINY_SIZE, "fp32", 20, True, CPU).values()
    windows = torch.arange(20).view(5, 4)
    loss = models.loaded("gpt2", TINY_SIZE, "fp32")(windows, labels=windows).loss
    assert ours().shape == (1, 20)
    for call in theirs:
        torch.testing.assert_close(-torch.cat(call()).mean(), loss)


def test_the_limit_counts_a_tied_table_once_and_an_untied_one_never():
    plain, int8 = (models.loaded("tricore", TINY_SIZE, x) for x in ("fp32", "int8"))
    held = sum(x.nbytes for x in int8.state_dict().values())
    assert memory_limit.bytes_per_token(plain) == 4 * TINY_SIZE.parameters
    assert memory_limit.bytes_per_token(int8) == held - int8.get_input_embeddings().weight.nbytes


def test_the_sizes_have_the_parameters_that_name_them():
    for size in (x for x in models.SIZES if x.label.endswith("M")):
        assert size.parameters / 1e6 == pytest.approx(float(size.label[:-1]), abs=0.5 if size.is_large else 0.05)


@pytest.mark.parametrize("architecture", ["mamba2", "llama"])
def test_a_gguf_file_has_about_tricores_parameters(architecture, tmp_path):
    gguf = pytest.importorskip("gguf")
    gguf_files.write_gguf(architecture, models.SMALL, path := tmp_path / "model.gguf")
    assert sum(x.n_elements for x in gguf.GGUFReader(path).tensors) == pytest.approx(models.SMALL.parameters, rel=0.05)


def test_the_large_gguf_file_has_the_layers_of_mamba2_130m():
    layers, shapes = gguf_files._mamba2(Mock(), models.LARGE)
    with torch.device("meta"):
        model = Mamba2ForCausalLM(Mamba2Config(hidden_size=768, num_heads=24, n_groups=1, num_hidden_layers=1))
    assert layers == 24
    assert sorted(map(math.prod, shapes.values())) == sorted(x.numel() for x in model.backbone.layers.parameters())


def test_llama_cpps_reports_become_the_time_of_one_step(monkeypatch):
    printed = {"llama-bench": '{"samples_ns": [16e9, 32e9, 96e9]}', "llama-batched-bench": '\n{"t_pp": 9, "t_tg": 8}\n'}
    monkeypatch.setattr(llama_cpp, "output_of", lambda program, *_: printed[program])
    monkeypatch.setattr(llama_cpp, "_file", Mock())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert [x() for x in llama_cpp.decode(models.SMALL, "fp32", 1).values()] == [1] * 6
    assert [x() for x in llama_cpp.prefill(models.LARGE, "fp32", 512).values()] == [32]
    batched = {name: x() for name, x in llama_cpp.decode(models.LARGE, "int8", 16).items()}
    assert batched == {"llama.cpp, mamba2 Q8_0, -t 2": 2, "llama.cpp, mamba2 F32, -t 2": 2}


def test_without_llama_cpp_its_cases_are_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(benchmark, "default_device", lambda: CPU)
    monkeypatch.setattr(report, "write", Mock())
    benchmark.main(tmp_path, only="^stream.feed|^onnxruntime|^prefill: 128M")
    assert "stream.feed: 0.9M\n    Not measured" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_pages_give_rates_limits_losses_and_a_slow_build(tmp_path, monkeypatch):
    for path in RESULTS.glob("*.jsonl"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    like = {**read_rows(RESULTS / "benchmark-cpu.jsonl")[0], "peak_bytes": None}
    rows = [
        ("generate: D=96, 3 rows", "tricore", 0.004, {}),
        ("generate: D=96, 3 rows", "gpt2", 0.002, {}),
        ("stream.feed: 0.9M", "tricore", 0.001, {}),
        ("stream.feed: 0.9M", "llama.cpp, llama F32, -t 1 -fa 0", 0.002, {"built_with": ["SSE3"]}),
        ("stream.feed: 128M, int8", "tricore", 0.005, {}),
        ("stream.feed: 128M, int8", memory_limit.NAME, 0.004, {}),
        ("stream.feed: 128M, int8", "llama.cpp, mamba2 Q8_0, -t 2", 0.0125, {"built_with": ["SSE3", "AVX2"]}),
        ("onnx export: 128M", "tricore", 30, {}),
    ]
    rows = [like | {"case": case, "contender": name, "median": x} | more for case, name, x, more in rows]
    write_rows(tmp_path / "benchmark-cpu.jsonl", rows)
    monkeypatch.setattr(report, "_draw", Mock())
    report.write(tmp_path, page := tmp_path / "performance.md")
    tables, losses, missing, *_ = re.split("### .* on a CPU|## GPU", page.read_text(encoding="utf-8"))
    assert "| 5.00 ms | llama.cpp (mamba2 Q8_0), 12.5 ms | 200 / 80.0 | **2.50×** |" in tables
    assert "| stream.feed: 128M, int8 | 200 | 250 | **80%** |" in tables
    assert "| onnx export: 128M | 30.0 s | – | – | – |" in tables
    assert losses.strip().splitlines()[2:] == [
        "| generate: D=96, 3 rows | 4.00 ms | GPT-2, 2.00 ms | 750 / 1,500 | **0.50×** |"
    ]
    assert "stream.feed: 7.7M" in missing
    assert "| 1,000 | llama.cpp built without AVX2 (llama F32) 500 |" in results_table(tmp_path)
