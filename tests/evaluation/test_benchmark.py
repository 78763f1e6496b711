"""That the benchmark runs and reports rightly. How fast anything is belongs to the benchmark itself."""

from functools import partial

import pytest
import torch

from evaluation.benchmark import __main__ as benchmark
from evaluation.benchmark import contenders
from evaluation.benchmark.cases import CASES, Case, measure
from evaluation.benchmark.report import races
from evaluation.records import RESULTS, read_rows, write_rows
from evaluation.study.decode_profile import PreallocatedCache, profile_gpt2
from evaluation.timing import default_device
from tricore_hf.train.record import commit

NAMES = ["tricore", "reference", "gpt2", "mamba2"]
TINY = contenders.Shape(2, 5, width=64)


@pytest.mark.parametrize("build", [contenders.training_step, contenders.prefill])
def test_every_contender_gets_a_row(build):
    pytest.importorskip("tricore")
    rows = measure(Case("any", partial(build, TINY, NAMES)), default_device(), budget=0)
    assert [row["contender"] for row in rows] == NAMES
    assert all(0 < row["p20"] <= row["median"] <= row["p80"] for row in rows)


def test_generate_is_timed_on_the_stated_number_of_tokens():
    for call in contenders.generate(2, 7, default_device()).values():
        assert call().shape == call().shape == (2, 8 + contenders.NEW_TOKENS)


def test_gpt2s_preallocated_cache_gives_its_own_tokens():
    cpu = torch.device("cpu")
    model, ids = profile_gpt2(20, cpu), torch.randint(256, (2, 6))
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    cache = PreallocatedCache(model.config, 2, 5, 5, cpu)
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
