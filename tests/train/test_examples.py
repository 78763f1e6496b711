"""Training on examples, scoring them and generating their completions."""

import io
import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.model.helpers import assert_close, assert_equal
from tests.train.example_rows import COLOURS, PROSE, as_chat, echo_rows, uneven_rows, write_rows
from tricore_hf.cli import main
from tricore_hf.data.examples.encoding import CHAT_TEMPLATE, Encoder, ids_of
from tricore_hf.data.examples.prompt_pieces import prompt_pieces
from tricore_hf.data.examples.rows import Example, Turn
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.loading import load_model
from tricore_hf.loss_tricore import penalty_weights
from tricore_hf.train.example_evaluation import score_model
from tricore_hf.train.loop import Training
from tricore_hf.train.presets import make_recipe
from tricore_hf.train.record import read_record

SMALL = {"hidden_size": 32, "num_heads": 2, "num_hidden_layers": 1}
TINY = [*(f"--model.{k}={x}" for k, x in SMALL.items()), "--context=64", "--batch_size=4", "--progress=no"]
LEARNS = [*TINY, "--steps=120", "--learning_rate=0.01", "--model.layer_decay_init=[3]", "--evaluations=1"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs on plain rows and on conversations."""
    folder = tmp_path_factory.mktemp("examples")
    for name, rows in (("plain", echo_rows()), ("chat", map(as_chat, echo_rows()))):
        main(
            [
                "train",
                f"--examples={write_rows(folder / f'{name}.jsonl', rows)}",
                f"--output_dir={folder / name}",
                *LEARNS,
            ]
        )
    return folder


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", uneven_rows())


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return tmp_path / "prose.txt"


def small_training(rows, model=None, **options):
    shape = SMALL | {"num_hidden_layers": 2} | (model or {})
    return Training(make_recipe(examples=str(rows), model=shape, **{"context": 64, "batch_size": 4} | options))


def examples_in(batch):
    """Each example's inputs and targets."""
    for ids, targets, positions in zip(*(batch[x] for x in ("input_ids", "targets", "position_ids")), strict=True):
        starts = (positions == 0).nonzero()[1:, 0]
        yield from (
            x for x in zip(ids.tensor_split(starts), targets.tensor_split(starts), strict=True) if (x[1] >= 0).any()
        )


def test_an_epoch_holds_every_example_once_and_whole_with_a_loss_only_on_completions(rows):
    source = small_training(rows, batch_size=1).source
    steps, found = range(source.training_tokens // 64), []
    for ids, targets in (x for step in steps for x in examples_in(source.batch(step, slice(None), CPU))):
        first = int((targets >= 0).nonzero()[0])
        assert targets[first:].tolist() == [*ids[first + 1 :].tolist(), source.tokenizer.eos_token_id]
        found.append([source.tokenizer.decode(x) for x in (ids[: first + 1], ids[first + 1 :])])
    assert sorted(found) == sorted([x.text for x in example.turns] for example in source.splits.training)
    assert re.search(r"\d are longer than a row of 64 tokens, and are read whole", source.describe())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"write_penalty": 0.3}, {}),
        (
            {"write_penalty": 0.3},
            {"gradient_accumulation_steps": 2, "piece_length": 20, "gradient_checkpointing": True},
        ),
        ({"architecture": "gpt2"}, {"gradient_accumulation_steps": 2}),
        ({"architecture": "mamba2"}, {}),
        ({"architecture": "gated_deltanet"}, {}),
    ],
    ids=str,
)
def test_a_step_has_the_gradients_of_its_examples_alone(model, options, rows):
    training = small_training(rows, model, max_grad_norm=1e9, **options)
    step = next(i for i in range(9) if training.source.batch(i, slice(None), CPU)["input_ids"].shape[1] > 64)
    total, count = 0, 0
    for ids, targets in examples_in(training.source.batch(step, slice(None), CPU)):
        output = training.model(
            ids[None], use_cache=False, **{"output_gates": True} if "write_penalty" in model else {}
        )
        total += functional.cross_entropy(output.logits[0], targets, reduction="sum")
        count += (own := (targets >= 0).sum())
        if "write_penalty" in model:
            total += own * 0.3 * torch.stack([x.write for x in output.gates]).mean()
    (total / count).backward()
    expected = [x.grad.clone() for x in training.model.parameters()]
    training.stepper.optimizer.step = lambda: None
    assert_close(training.step(step), total / count)
    assert_close([x.grad for x in training.model.parameters()], expected)


def test_background_grows_by_stages_within_the_rows_and_changes_no_target(rows, prose):
    source = small_training(rows, background=str(prose), background_tokens=[0, 100], context=384, steps=10).source
    early, late = (source.batch_in_run(step, 10, slice(None), CPU) for step in (4, 5))
    assert early["input_ids"].shape == late["input_ids"].shape == (4, 384)
    assert [" passed by" in "".join(source.tokenizer.batch_decode(x["input_ids"])) for x in (early, late)] == [
        False,
        True,
    ]
    assert (late["targets"] >= 0).sum() == late["count"]
    answers = {x.turns[0].text.rpartition("\n")[2]: x.completions[0] for x in source.splits.training}
    for ids, _ in examples_in(late):
        question, _, answer = source.tokenizer.decode(ids).rpartition("\n")[2].partition("?")
        assert answers[question + "?"] == answer


@pytest.mark.parametrize("form", [dict, as_chat])
@pytest.mark.parametrize("tokenizer", [{}, {"train_tokenizer": None}], ids=["learned", "bytes"])
def test_writes_cost_more_at_the_background_and_only_there(form, tokenizer, prose, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", (form(x | {"prompt": "Été. " + x["prompt"]}) for x in echo_rows()))
    options = {"background": str(prose), "background_tokens": [100], "context": 256, **tokenizer}
    even, dearer = (small_training(rows, {"write_penalty": 0.1}, background_penalty=x, **options) for x in (1, 50))
    batch = dearer.source.batch(0, slice(None), CPU)
    usual = penalty_weights(batch["targets"] >= 0, None, batch["position_ids"])
    is_background = batch["write_weights"] != usual
    assert_close(batch["write_weights"][is_background], 50 * usual[is_background])
    marked, others = (dearer.source.tokenizer.decode(batch["input_ids"][x]) for x in (is_background, ~is_background))
    assert re.fullmatch(r"(\s*On day \d+ [\w ]+ passed by\.?)+\s*", marked)  # ".\n" may end in the question
    assert not re.search("On|day|passed|by", others)
    pieces = small_training(rows, {"write_penalty": 0.1}, background_penalty=50, piece_length=100, **options)
    assert_close(pieces.step(0), loss := dearer.step(0))
    assert loss > even.step(0) + 0.5


def test_the_background_is_found_in_a_turn_that_the_template_trims():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE.replace("message.content", "(message.content | trim)")
    example, encoder = Example([Turn("  ab cd?", False, "user"), Turn("e", True, "assistant")]), Encoder(tokenizer)
    flags = encoder.within(example, "  ab cd", np.array([0, 4, 5, 6]))
    assert tokenizer.decode(ids_of(encoder.encode([example])[0])[flags]) == "abc"


def test_a_stopped_run_with_background_ends_with_the_same_weights(tricore, rows, prose, before_step, tmp_path):
    options = [
        "--examples",
        rows,
        "--background",
        prose,
        "--background_tokens=[0,20,40]",
        "--steps=6",
        "--evaluations=0",
    ]
    printed = tricore("train", *options, *TINY, "--output_dir", tmp_path / "whole")
    before_step(2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        tricore("train", *options, *TINY, "--output_dir", tmp_path / "stopped")
    moved = rows.rename(tmp_path / "moved.jsonl")
    tricore("train", "--resume", "--examples", moved, "--output_dir", tmp_path / "stopped", "--progress=no")
    assert_equal(*(load_file(tmp_path / x / "model.safetensors") for x in ("stopped", "whole")))
    assert "buried_exact_match" in printed
    assert printed.endswith(tricore("evaluate", tmp_path / "stopped"))
    assert "buried in text from `prose.txt`" in (card := (tmp_path / "stopped" / "README.md").read_text("utf-8"))
    assert str(tmp_path) not in card


@pytest.mark.parametrize("kind", ["plain", "chat"])
def test_a_task_is_learned_and_generation_stops_at_the_completions_end(kind, trained, tricore, capsys):
    run, prompt = trained / kind, "Item 777 is gold.\nColour?"
    metrics = read_record(run)["metrics"]
    assert (metrics["exact_match"], metrics["commonest_answer"] < 0.5) == (1, True)
    assert tricore("generate", run, "--prompt", prompt) == ("gold\n" if kind == "chat" else f"{prompt} gold\n")
    code = re.search(r"```python\n(.*?)```", (run / "README.md").read_text("utf-8"), re.S)[1]
    exec(code.replace('"."', repr(str(run))).replace('"Your prompt"', repr(prompt)), {})
    assert capsys.readouterr().out.strip() == "gold"


def test_evaluation_agrees_with_greedy_decoding_and_writes_predictions(trained, tmp_path, capsys):
    long = "Item 5 is red. " * 700
    cases = [
        ("Item 4 is red.", "red"),
        ("Item 901 is blue.", "blu"),
        ("Item 902 is blue.", "red"),
        (long + "Item 9 is gold.", "gold"),
    ]
    path = write_rows(tmp_path / "a.jsonl", [{"input": x, "question": "Colour?", "target": y} for x, y in cases])
    columns = ["--prompt_column=input,question", "--completion_column=target", f"--output={tmp_path / 'out.jsonl'}"]
    main(["evaluate", str(trained / "plain"), f"--examples={path}", *columns])
    printed, written = capsys.readouterr(), list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    model, tokenizer = (x.from_pretrained(trained / "plain") for x in (AutoModelForCausalLM, AutoTokenizer))
    for (text, answer), row in zip(cases, written, strict=True):
        ids = tokenizer(f"{text}\nColour?", return_tensors="pt").input_ids
        greedy = tokenizer.decode(model.generate(ids)[0, ids.shape[1] :], skip_special_tokens=True)
        assert (row["prediction"], row["exact_match"]) == (greedy, greedy == f" {answer}")
    assert ids.shape[1] > 4096
    assert [x["exact_match"] for x in written[:3]] == [True, False, False]
    assert re.match(
        rf"exact_match +{25 * sum(x['exact_match'] for x in written)}.00%\ncommonest_answer +50.00%", printed.out
    )
    assert "trained on 1 of these 4 prompts" in printed.err


def test_validation_examples_without_the_training_completions_space_score_the_same(tmp_path):
    rows, scores = echo_rows(30), []
    training = write_rows(tmp_path / "a.jsonl", rows[:20])
    for space in ("", " "):
        other = write_rows(tmp_path / "b.jsonl", [x | {"completion": space + x["completion"][1:]} for x in rows[20:]])
        scores.append(small_training(training, validation_examples=str(other)).evaluate(final=True))
    assert scores[0] == scores[1]


@pytest.mark.parametrize("architecture", ["tricore", "gpt2", "mamba2", "gated_deltanet"])
def test_a_long_example_scores_as_it_does_in_one_call(architecture, rows, monkeypatch):
    training = small_training(rows, {"architecture": architecture})
    expected = training.evaluate(final=True)
    monkeypatch.setattr("tricore_hf.train.sources.exact_match._LONG", 10)
    monkeypatch.setattr("tricore_hf.train.scoring._TOKENS_PER_CALL", {"cpu": 7, "cuda": 7})
    assert training.evaluate(final=True) == pytest.approx(expected, rel=1e-5)


def test_long_examples_that_are_read_together_score_as_they_do_alone(trained, monkeypatch):
    model, tokenizer = load_model(str(trained / "plain"))
    texts = [f"{'Item 5 is red. ' * (20 + i)}Item 9 is {x}.\nColour?" for i, x in enumerate(COLOURS * 2)]
    examples = [Example.of(text, f" {x}") for text, x in zip(texts, COLOURS + COLOURS[::-1], strict=True)]
    expected, rows = score_model(model, tokenizer, examples, alone := io.StringIO()), []
    monkeypatch.setattr("tricore_hf.train.sources.exact_match._LONG", 10)
    monkeypatch.setattr("tricore_hf.data.examples.encoding._GROUP_LENGTH", 10)
    monkeypatch.setattr("tricore_hf.train.scoring._TOKENS_PER_CALL", {"cpu": 40, "cuda": 40})
    monkeypatch.setattr("tricore_hf.train.scoring._LONG_ROWS_PER_CALL", {"cpu": 3, "cuda": 3})
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert score_model(model, tokenizer, examples, together := io.StringIO()) == pytest.approx(expected, rel=1e-4)
    assert (together.getvalue(), max(rows)) == (alone.getvalue(), 3)


def test_generate_reads_a_file_or_standard_input_as_training_would(trained, tricore, tmp_path, monkeypatch):
    tokenizer, text = AutoTokenizer.from_pretrained(trained / "plain"), "Item 5 is red.\n" * 5000 + "Item 9 is gold."
    (path := tmp_path / "a.txt").write_bytes(f"\ufeff{text}\n\n".replace("\n", "\r\n").encode())
    (encoded,) = Encoder(tokenizer).encode([Example.of(f"{text}\nColour?", " gold")])
    assert (
        torch.cat(list(prompt_pieces(tokenizer, "Colour?", str(path))), 1)[0].tolist() == ids_of(encoded)[:-2].tolist()
    )
    whole = tricore("generate", trained / "plain", "--prompt", f"{text}\nColour?").rpartition("?")[2]
    assert whole.strip() in COLOURS
    assert (
        tricore("generate", trained / "plain", "--file", path, "--prompt=Colour?", "--samples=2")
        == f"{whole}---\n{whole}"
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Item 9 is blue.")))
    assert tricore("generate", trained / "chat", "--file=-", "--prompt=Colour?") == "blue\n"


def test_fine_tuning_a_text_model_makes_it_answer_greedily_and_stop(train, run, tricore, tmp_path):
    train()
    rows = write_rows(tmp_path / "chat.jsonl", map(as_chat, echo_rows(20)))
    options = ["--minutes=0.005", "--batch_size=2", "--context=64", "--evaluations=1", "--model.write_threshold=0.05"]
    tricore("train", "--examples", rows, "--init_from", run, "--output_dir", tmp_path / "tuned", *options)
    model, tokenizer = (x.from_pretrained(tmp_path / "tuned") for x in (AutoModelForCausalLM, AutoTokenizer))
    assert (model.generation_config.do_sample, model.generation_config.eos_token_id) == (False, tokenizer.eos_token_id)
    assert (model.config.write_threshold, len(tokenizer), bool(tokenizer.chat_template)) == (0.05, 257, True)


def test_fine_tuning_on_text_makes_it_continue_a_prompt_again(trained, tricore, text_file, run):
    tricore(
        "train", "--text", text_file, "--init_from", trained / "chat", "--output_dir", run, "--steps=1", "--context=16"
    )
    assert AutoModelForCausalLM.from_pretrained(run).generation_config.do_sample
    assert tricore("generate", run, "--prompt=Line", "--max_new_tokens=1").startswith("Line")


def test_a_twin_reads_the_same_examples(trained, tricore, rows, tmp_path):
    table = tricore("compare", trained / "plain", "--twin", "--output", tmp_path / "a.png")
    ours, theirs = (read_record(trained / x)["history"][-1]["tokens"] for x in ("plain", "plain-twin"))
    assert ours == theirs
    assert all(x in table for x in ("Exact match", "GPT-2", f"{ours:,}"))
    assert "NOT COMPARABLE" not in table
    tricore("train", "--examples", rows, "--output_dir", tmp_path / "b", *TINY, "--steps=1", "--evaluations=0")
    assert "NOT COMPARABLE" in tricore("compare", trained / "plain", tmp_path / "b", "--output", tmp_path / "a.png")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--text=a.txt", "exactly one of"),
        ("--text_column=a", "use --prompt_column"),
        ("--background_tokens=[8]", "goes with --background"),
        ("--carry_windows=2", "is for text"),
        ("--background=rows.txt", "No such file"),
    ],
)
def test_options_that_cannot_work_are_refused(option, cause, tricore, rows, run):
    with pytest.raises(SystemExit, match=cause):
        tricore("train", "--examples", rows, "--output_dir", run, option)
