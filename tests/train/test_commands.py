"""`tricore train`, `generate` and `evaluate`, as a user calls them."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.test_corpus import as_csv, as_jsonl, write
from tests.data.test_corpus_tokens import save_tiny_tokenizer
from tests.train.conftest import TEXT, TINY
from tricore_hf.commands import inspect
from tricore_hf.commands.inspect import draw_gates
from tricore_hf.commands.parser import Parser
from tricore_hf.commands.train import parse
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.quantisation import QuantisedLinear
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record

RECIPES = sorted(Path(__file__).parents[2].glob("training/recipes/*.yaml"))


def scores(printed):
    return {name: float(value.rstrip("%")) for name, value in map(str.split, printed.splitlines())}


def parsed(*arguments):
    return parse(Parser(), ["--output_dir", "unused", *map(str, arguments)])[0]


def test_mutation_is_learned_with_discovered_roles(mutation_run):
    record = read_record(mutation_run)
    assert record["metrics"]["accuracy"] >= 0.995
    assert record["metrics"]["floor"] == pytest.approx(0.458, abs=0.01)
    assert (record["parameters"], record["state_bytes"]) == (61851, 4608)


def test_mutation_is_solved_through_generate_cut_at_the_query(mutation_run):
    model, samples = AutoModelForCausalLM.from_pretrained(mutation_run), Mutation().held_out("validation")
    assert model.config.hold_trace_token_ids == [59]
    cuts = [103, 108, 113, 118]
    generated = torch.stack([model.generate(samples["input_ids"][:, :cut])[:, -1] for cut in cuts], 1)
    assert (generated == samples["targets"][:, [cut - 1 for cut in cuts]]).float().mean() >= 0.995


def test_a_typed_program_is_answered(tricore, mutation_run):
    program = "LET a1 = v3 ; LET a2 = v4 ; SET v3 = 5 ; SET v4 = 7 ; SET v3 = 9 ; RET a1 ="
    assert tricore("generate", mutation_run, "--prompt", program) == f"{program} 9\n"
    with pytest.raises(SystemExit, match="does not know the word 'x9'"):
        tricore("generate", mutation_run, "--prompt", "LET x9")


def test_evaluate_repeats_the_record_and_takes_task_changes(tricore, mutation_run):
    recorded = read_record(mutation_run)["metrics"]
    assert scores(tricore("evaluate", mutation_run))["floor"] == round(100 * recorded["floor"], 2)
    assert scores(tricore("evaluate", mutation_run, "--task.hot", 4))["floor"] == 25
    with pytest.raises(SystemExit, match="change the vocabulary"):
        tricore("evaluate", mutation_run, "--task.tier_size", 8)


@pytest.mark.parametrize("architecture", ["tricore", "gpt2"])
def test_text_is_learned_and_continued(tricore, text_file, tmp_path, architecture):
    run = tmp_path / "run"
    options = ["--model.architecture", architecture, "--steps", 200, "--learning_rate", "1e-2"]
    tricore("train", "--text", text_file, "--output_dir", run, *TINY, *options)
    loss = read_record(run)["metrics"]["loss"]
    assert loss < 0.5
    assert scores(tricore("evaluate", run))["loss"] == pytest.approx(loss, abs=1e-4)
    assert (
        tricore("generate", run, "--prompt", "quick b", "--temperature", 0, "--max_new_tokens", 8)
        == "quick brown fox\n"
    )
    greedy = ["generate", run, "--prompt=quick b", "--temperature=0", "--max_new_tokens=4"]
    assert tricore(*greedy, "--samples=2") == "quick brown\n---\nquick brown\n"
    sample = ["generate", run, "--prompt", "Line", "--temperature", 2, "--seed"]
    assert tricore(*sample, 1) == tricore(*sample, 1) != tricore(*sample, 2)
    moved = text_file.rename(tmp_path / "moved.txt")
    assert scores(tricore("evaluate", run, "--text", moved))["loss"] < 0.5


@pytest.mark.parametrize("architecture", ["tricore", "gpt2", "mamba2"])
def test_packed_rows_are_learned(tricore, tmp_path, architecture):
    run, table = tmp_path / "run", write(tmp_path / "a.csv", as_csv(TEXT.splitlines(), "body"))
    options = ["--model.architecture", architecture, "--steps", 60, "--learning_rate", "1e-2"]
    tricore("train", "--text", table, "--output_dir", run, *TINY, *options, "--gradient_accumulation_steps", 2)
    loss = read_record(run)["metrics"]["loss"]
    assert loss < 1
    assert scores(tricore("evaluate", run))["loss"] == pytest.approx(loss, abs=1e-4)
    same_rows = write(tmp_path / "a.jsonl", as_jsonl(TEXT.splitlines()))
    one_row = ["--max_tokens", 2000] + ["--context", 2000] * (architecture != "gpt2")
    assert tricore("evaluate", run, "--text", same_rows, *one_row) == tricore(
        "evaluate", run, "--text", table, *one_row
    )


@pytest.mark.parametrize(("kind", "architecture"), [("byte-level", "gpt2"), ("wordpiece", "tricore")])
def test_a_tokenizer_is_saved_with_the_run_and_scored_in_bytes(tricore, text_file, tmp_path, kind, architecture):
    run, folder = tmp_path / "run", save_tiny_tokenizer(tmp_path / "tokenizer", kind, TEXT)
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, add_special_tokens=False).input_ids
    held_out = shutil.copy(text_file, tmp_path / "held_out.txt")
    text_file.write_text(TEXT * 2, encoding="utf-8")
    options = ["--tokenizer", folder, "--validation_text", held_out, "--model.architecture", architecture]
    tricore("train", "--text", text_file, "--output_dir", run, *TINY, *options, "--steps", 2)
    shutil.rmtree(folder)
    saved = AutoTokenizer.from_pretrained(run)(TEXT, return_offsets_mapping=True)
    assert saved.input_ids == ids
    scored_bytes = len(TEXT[saved.offset_mapping[0][1] :].encode())
    metrics = read_record(run)["metrics"]
    assert metrics["bits_per_byte"] == pytest.approx(metrics["loss"] * (len(ids) - 1) / scored_bytes / math.log(2))
    assert scores(tricore("evaluate", run))["bits_per_byte"] == pytest.approx(metrics["bits_per_byte"], abs=1e-4)
    assert tricore("generate", run, "--prompt", "fox", "--max_new_tokens", 1).startswith("f")


def test_prompts_stay_text(tricore, text_file, tmp_path):
    tricore("train", "--text", text_file, "--output_dir", tmp_path / "run", *TINY, "--steps", 1)
    for prompt in ["ROMEO:", "null", "012", "{a: 1}", "[1]", " 'x' ", "a: b\n- c", "-", "${HOME}", "true"]:
        assert tricore("generate", tmp_path / "run", f"--prompt={prompt}", "--max_new_tokens", 1).startswith(prompt)
    with pytest.raises(SystemExit, match="prompt is empty"):
        tricore("generate", tmp_path / "run", "--prompt", "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "is empty"), (b"short\n", "too short"), (TEXT.encode("utf-16"), "not UTF-8")],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_bad_text_names_the_file_and_the_cause(tricore, tmp_path, content, cause):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=cause) as error:
        tricore("train", "--text", path, "--output_dir", tmp_path / "run")
    assert "book.txt" in str(error.value)
    assert not (tmp_path / "run").exists()


def test_a_run_is_overwritten_only_when_asked(tricore, text_file, tmp_path):
    run = tmp_path / "run"
    command = ["train", "--text", text_file, "--output_dir", run, *TINY, "--steps"]
    tricore(*command, 1)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="already holds a run"):
        tricore(*command, 2)
    assert read_record(run)["recipe"]["steps"] == 1
    tricore(*command, 2, "--overwrite")
    assert read_record(run)["recipe"]["steps"] == 2
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_never_written_to(tricore, text_file):
    with pytest.raises(SystemExit, match="not a run's"):
        tricore("train", "--text", text_file, "--output_dir", text_file.parent, *TINY, "--overwrite")
    assert list(text_file.parent.iterdir()) == [text_file]


def test_a_track_sets_the_defaults_and_options_override_them(tmp_path):
    assert parsed("--track", "four_hop") == Recipe.for_track("four_hop")
    assert parsed("--track", "infix", "--model.architecture", "gpt2").model.num_hidden_layers == 2
    (tmp_path / "r.yaml").write_text("track: two_hop\nlearning_rate: 3e-4\nsteps: 7\nmodel: {max_loops: 1}\n")
    expected = Recipe.for_track("two_hop").changed({"max_loops": 1}, learning_rate=3e-4, steps=9, task={"gap": 8})
    assert parsed("--config", tmp_path / "r.yaml", "--steps", 9, "--task.gap", 8) == expected


@pytest.mark.parametrize("yaml", ["stepz: 3", "model: {hiden_size: 3}"])
def test_a_misspelt_recipe_key_is_named(tmp_path, yaml):
    (tmp_path / "r.yaml").write_text(f"track: mutation\n{yaml}\n")
    with pytest.raises(ValueError, match=r"r\.yaml.*(stepz|hiden_size)"):
        parsed("--config", tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "exactly one of"),
        ("--track mutation --steps 0", "steps must be"),
        ("--track mutation --learning_rate -1", "learning_rate must be"),
        ("--track mutation --model.max_loops -1", "max_loops must be"),
        ("--track source_code --tokenizer a/b", "--tokenizer goes with --text"),
        ("--text a.txt --text_max_tokens 0", "text_max_tokens must be"),
        ("--track mutation --model.dropout 1", "dropout must be"),
        ("--track mutation --model.readout_init .inf", "readout_init must be"),
        ("--track mqar --task.vocabulary 200", "needs pairs < vocabulary / 2"),
        ("--track nine_hop", "no track 'nine_hop'"),
    ],
)
def test_impossible_recipes_name_the_cause(tricore, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=cause):
        tricore("train", "--output_dir", tmp_path, *options.split())


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.name)
def test_shipped_recipes_parse(path):
    needs = {"text": ["--text=book.txt"], "books": ["--text=book.txt"], "babilong": ["--examples=a", "--background=b"]}
    assert parsed("--config", path, *needs.get(path.stem.partition("_")[0], [])).steps > 0


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_mixed_precision_learns(tricore, text_file, tmp_path, precision):
    options = ["--steps", 40, "--learning_rate", "1e-2", "--mixed_precision", precision]
    tricore("train", "--text", text_file, "--output_dir", tmp_path / "run", *TINY, *options)
    record = read_record(tmp_path / "run")
    assert record["recipe"]["mixed_precision"] == precision
    assert record["metrics"]["loss"] < 2.5


def test_inspect_draws_the_closed_gates_of_the_roles(tricore, mutation_run, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(inspect, "draw_gates", lambda *given: drawn.append(draw_gates(*given)) or drawn[0])
    tricore("inspect", mutation_run, "--prompt", "SET v1 = 2 ;", "--output", tmp_path / "gates.png")
    assert (tmp_path / "gates.png").read_bytes().startswith(b"\x89PNG")
    axes = drawn[0].axes[0]
    assert [x.get_text() for x in axes.get_xticklabels()] == ["SET", "v1", "=", "2", ";"]
    rows = dict(zip([x.get_text() for x in axes.get_yticklabels()], axes.images[0].get_array(), strict=True))
    assert (rows["write gate, head 1"] == 0).tolist() == [False, False, True, False, True]
    assert (rows["trace gate, head 4"] == 0).tolist() == [False, False, True, False, False]
    assert list(sum(rows[f"hop weight, hop {i}"] for i in (1, 2, 3))) == pytest.approx([1] * 5)


@pytest.mark.parametrize("command", ["generate", "score", "evaluate"])
def test_a_command_runs_the_quantised_model(command, tricore, train, run, text_file, monkeypatch):
    train("--steps=2")
    used, forward = set(), QuantisedLinear.forward
    monkeypatch.setattr(QuantisedLinear, "forward", lambda self, x: used.add(self.packed.dtype) or forward(self, x))
    options = {"generate": ["--prompt=a", "--max_new_tokens=2"], "score": [text_file], "evaluate": []}[command]
    assert tricore(command, run, *options, "--quantize=int4")
    assert used == {torch.uint8, torch.int8}
