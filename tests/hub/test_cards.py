import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from evaluation import cards
from evaluation.records import write_rows
from tests.hub.conftest import AWKWARD_NAME, code_blocks
from tricore_hf.cards import model_card
from tricore_hf.commands.parser import Parser
from tricore_hf.commands.train import parse
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record

RUNS = ["track", "track_gpt2", "text", "text_gpt2"]


def indexed_results(card):
    return {result.metric_type: result.metric_value for result in ModelCard(str(card)).data.eval_results}


def changed(record, **recipe):
    return record | {"recipe": record["recipe"] | recipe}


@pytest.mark.parametrize("name", RUNS)
def test_the_usage_runs_as_printed(runs, name, tricore, monkeypatch):
    monkeypatch.chdir(runs / name)
    card, variables = ModelCard.load("README.md"), {}
    exec(code_blocks(card, "python")[0], variables)
    prompt = variables["prompt"]
    assert variables["tokenizer"].decode(variables["output"][0]).startswith(prompt)
    assert tricore(*shlex.split(code_blocks(card, "sh")[0])[1:]).startswith(prompt)


@pytest.mark.parametrize("name", RUNS)
def test_the_printed_command_and_yaml_are_the_runs_recipe(runs, name, monkeypatch, tmp_path):
    monkeypatch.chdir(runs)
    card, recipe = ModelCard.load(f"{name}/README.md"), Recipe.from_dict(read_record(name)["recipe"])
    recipe = recipe.changed(text=recipe.text and Path(recipe.text).name)
    assert parse(Parser(), shlex.split(code_blocks(card, "sh")[1])[2:])[0].changed(mixed_precision="no") == recipe
    (tmp_path / "recipe.yaml").write_text(code_blocks(card, "yaml")[0], encoding="utf-8")
    assert parse(Parser(), ["--config", str(tmp_path / "recipe.yaml"), "--output_dir=unused"])[0] == recipe


def test_the_examples_answer_is_the_last_value_set(runs):
    usage = code_blocks(ModelCard.load(runs / "track/README.md"), "python")[0]
    *statements, query = [x.split() for x in usage.split('prompt = "')[1].split('"')[0].split(";") if x.strip()]
    values = {words[1]: words[3] for words in statements if words[0] != "NOP"}
    assert query[0::2] == ["RET", "="]
    assert usage.endswith(f"the right answer is {values[values[query[1]]]}\n")


def test_results_stand_beside_the_baseline_and_the_floor(runs):
    ours, baseline = read_record(runs / "track"), read_record(runs / "track_gpt2")
    ours["metrics"]["accuracy"], baseline["metrics"]["accuracy"] = 0.995, 0.25
    card = model_card(ours, baseline)
    results = indexed_results(card)
    assert (results["accuracy"], results["baseline_accuracy"], results["floor_accuracy"]) == (0.995, 0.25, 0.458496)
    assert (
        "| This model | GPT-2 baseline | Floor |\n|---|--:|--:|--:|\n| Accuracy | 99.50% | 25.00% | 45.85% |"
        in card.text
    )
    assert "No baseline" not in card.text


def test_what_was_not_measured_is_not_claimed(runs):
    card = ModelCard.load(runs / "text/README.md")
    assert set(indexed_results(card)) == {"accuracy", "loss", "perplexity", "bits_per_byte"}
    assert "No baseline was run for this card.\nNo floor was measured." in card.text


def test_each_card_states_what_is_true_of_its_model(runs):
    claims = [
        "token roles",
        "closed grammar",
        "repeat passages",
        "bytes per sequence",
        "reads at most",
        "bedrock-tricore",
    ]
    found = {name: [int(x in (runs / name / "README.md").read_text("utf-8")) for x in claims] for name in RUNS}
    assert found == {
        "track": [1, 1, 0, 1, 0, 1],
        "track_gpt2": [0, 1, 0, 0, 1, 1],
        "text": [0, 0, 1, 1, 0, 1],
        "text_gpt2": [0, 0, 1, 0, 1, 1],
    }
    state = AutoModelForCausalLM.from_pretrained(runs / "text")(torch.tensor([[1]]), use_cache=True).past_key_values
    assert f"a state of {state.nbytes:,} bytes" in ModelCard.load(runs / "text/README.md").text


@pytest.mark.parametrize(
    ("ours", "theirs", "changes", "cause"),
    [
        ("track", "track", {}, "is a TriCore run"),
        ("track", "text_gpt2", {}, "its track is None, not mutation"),
        ("track", "track_gpt2", {"task": {"hot": 3}}, "its task is"),
        ("text", "text_gpt2", {"text": f"/elsewhere/{AWKWARD_NAME}"}, "its text is /elsewhere"),
        ("text", "text_gpt2", {"validation_fraction": 0.2}, "its validation_fraction is 0.2, not 0.1"),
        ("text", "text_gpt2", {"tokenizer": "someone/words"}, "its tokenizer is"),
    ],
)
def test_a_baseline_on_other_data_is_refused(runs, ours, theirs, changes, cause):
    with pytest.raises(ValueError, match=cause):
        model_card(read_record(runs / ours), changed(read_record(runs / theirs), **changes))


@pytest.mark.parametrize(
    ("text", "shown", "span"),
    [
        (f"/home/me/{AWKWARD_NAME}", AWKWARD_NAME, f"`` {AWKWARD_NAME} ``"),
        ("/home/me/a\n---\n```\udcff.txt", "a?---?```?.txt", "```` a?---?```?.txt ````"),
        ("C:\\home\\me\\漢字.txt", "漢字.txt", "`漢字.txt`"),
        ("/home/me/no", "no", "`no`"),
        ("someone/corpus", "someone/corpus", "`someone/corpus`"),
    ],
    ids=["punctuation", "line breaks", "windows", "yaml word", "hub"],
)
def test_names_stay_text_and_lose_their_folders(runs, text, shown, span):
    paths = {"text": text, "validation_text": "/home/me/other.txt", "tokenizer": "/home/me/words"}
    card = ModelCard(str(model_card(changed(read_record(runs / "text"), **paths))))
    assert card.data.eval_results[0].dataset_name == yaml.safe_load(code_blocks(card, "yaml")[0])["text"] == shown
    assert shlex.split(code_blocks(card, "sh")[1])[2] == f"--text={shown}"
    assert f"The text of {span}, which" in card.text
    assert "home" not in str(card)


def test_the_projects_cards_come_from_the_records_and_train_their_model(runs, tmp_path, tricore, monkeypatch):
    track, gpt2 = read_record(runs / "track"), read_record(runs / "track_gpt2")
    other_seed = changed(track, seed=1) | {"metrics": track["metrics"] | {"accuracy": 1.0}}
    rows = [other_seed | {"arm": "default"}, gpt2 | {"arm": "gpt2"}]
    rows += [changed(track, track=name) | {"arm": "default"} for name in TRACKS]
    write_rows(tmp_path / "tracks.jsonl", rows)
    write_rows(tmp_path / "text.jsonl", [read_record(runs / "text_gpt2"), read_record(runs / "text")])
    monkeypatch.chdir(tmp_path)
    cards.main(tmp_path, Path("cards"))

    assert {path.stem for path in Path("cards").iterdir()} == {*TRACKS, "text"}
    for name, run in {"mutation": "track", "text": "text"}.items():
        results = indexed_results(ModelCard.load(f"cards/{name}.md"))
        expected = [read_record(runs / x)["metrics"]["accuracy"] for x in (run, f"{run}_gpt2")]
        assert [results["accuracy"], results["baseline_accuracy"]] == pytest.approx(expected, abs=1e-6)

    card = ModelCard.load("cards/mutation.md")
    for command in code_blocks(card, "sh"):
        tricore(*shlex.split(command)[1:])
    exec(code_blocks(card, "python")[0], {})
    assert json.loads(Path("runs/mutation/run.json").read_text())["metrics"] == pytest.approx(
        track["metrics"], abs=2e-3
    )
