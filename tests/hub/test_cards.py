import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from tests.hub.conftest import AWKWARD_NAME, REPO, code_blocks
from tests.hub.stand_in import Repository
from tests.train.conftest import TINY
from tricore_hf.cards import model_card
from tricore_hf.commands.parser import Parser
from tricore_hf.commands.train import parse
from tricore_hf.data.tasks.task import Task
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
    card = ModelCard(str(model_card(changed(read_record(runs / "text"), **paths) | {"data": None})))
    assert yaml.safe_load(code_blocks(card, "yaml")[0])["text"] == shown
    assert card.data.eval_results[0].dataset_name == "other.txt"
    assert shlex.split(code_blocks(card, "sh")[1])[2] == f"--text={shown}"
    assert f"The text of {span}, which" in card.text
    assert "home" not in str(card)


@pytest.mark.parametrize("column", ["Question / Answer", "/items/text", "a\\b", "it's\u00a0here", "012"])
def test_options_that_are_not_paths_stand_as_typed(runs, column):
    card = model_card(changed(read_record(runs / "text"), text_column=column))
    assert parse(Parser(), shlex.split(code_blocks(card, "sh")[1])[2:])[0].text_column == column
    assert yaml.safe_load(code_blocks(card, "yaml")[0])["text_column"] == column


@pytest.mark.parametrize(
    ("options", "scored_on"),
    [([], "train"), (["--validation_split=test"], "test")],
    ids=["its end", "a split"],
)
def test_a_hub_dataset_is_named_with_its_split(hub, tricore, tmp_path, options, scored_on):
    def rows(word):
        return "".join(json.dumps({"text": f"{word} {i * i} of {word} {i}"}) + "\n" for i in range(60)).encode()

    hub.repositories["datasets/someone/corpus"] = Repository({"train.jsonl": rows("one"), "test.jsonl": rows("two")})
    tricore("train", "--text=someone/corpus", *options, *TINY, "--steps=1", "--output_dir", tmp_path / "run")
    metadata = ModelCard.load(tmp_path / "run/README.md").data
    assert metadata.datasets == ["someone/corpus"]
    assert {(x.dataset_type, x.dataset_split) for x in metadata.eval_results} == {("someone/corpus", scored_on)}


def test_several_baselines_stand_side_by_side_and_may_win(runs):
    ours, gpt2 = read_record(runs / "text"), read_record(runs / "text_gpt2")
    llama = changed(gpt2, model=gpt2["recipe"]["model"] | {"architecture": "llama"})
    baselines = [x | {"metrics": {"loss": loss}} for x, loss in ((gpt2, 9.0), (llama, 0.5), (gpt2, 0.25))]
    card = model_card(ours, baselines)
    assert "| This model | GPT-2 baseline | llama baseline | GPT-2 baseline 2 |" in card.text
    assert f"| {ours['metrics']['loss']:.4f} | 9.0000 | 0.5000 | 0.2500 |" in card.text
    assert [indexed_results(card)[f"baseline{x}_loss"] for x in ("", "_2", "_3")] == [9, 0.5, 0.25]
    with pytest.raises(ValueError, match="other data"):
        model_card(ours, [gpt2, read_record(runs / "track_gpt2")])


def test_a_fine_tuned_card_names_its_parent_its_commit_and_the_kept_step(runs, tricore, tmp_path, monkeypatch):
    monkeypatch.setenv("TRICORE_COMMIT", "abc123")
    options = ["--text", runs / AWKWARD_NAME, "--init_from", runs / "text", "--steps=2", "--context=16"]
    tricore("train", *options, "--progress=no", "--output_dir", tmp_path / "run")
    card, record = ModelCard.load(tmp_path / "run/README.md"), read_record(tmp_path / "run")
    digest = read_record(runs / "text")["weights_digest"]
    assert f"fine-tuned from `text`, whose weights had the digest `{digest[:12]}`" in card.text
    assert f"step {record['kept_step']}, which validated best. The held-out score was also used to" in card.text
    assert "commit `abc123`" in card.text
    assert "from scratch" not in card.text
    assert runs.name not in str(card)
    assert card.data.base_model is None
    monkeypatch.chdir(runs)
    again = parse(Parser(), shlex.split(code_blocks(card, "sh")[1])[2:])[0]
    assert again == Recipe.from_dict(record["recipe"]).changed(text=AWKWARD_NAME, init_from="text")
    from_hub = changed(record, init_from=REPO) | {"parent": {"name": REPO, "digest": digest}}
    assert model_card(from_hub).data.base_model == REPO


@dataclass(frozen=True)
class Quotes(Task):
    def generate(self, draws):
        ids = draws.below(2, 4)
        return {"input_ids": ids, "targets": torch.cat([torch.full_like(ids[:, 1:], -100), ids[:, :1]], 1)}

    def token_names(self):
        return ['"', "\\"]


def test_a_users_task_and_architecture_get_a_card_that_runs(tricore, tmp_path, monkeypatch):
    options = [f"--track={__name__}:Quotes", "--model.architecture=llama", "--model.hidden_size=16", "--steps=1"]
    tricore("train", *options, "--evaluations=0", "--progress=no", "--output_dir", tmp_path)
    monkeypatch.chdir(tmp_path)
    card, variables = ModelCard.load("README.md"), {}
    assert card.data.model_name == "llama on Quotes"
    assert "tracks" not in str(card)
    exec(code_blocks(card, "python")[0], variables)
    assert variables["output"].shape == (1, 5)
    recipe = parse(Parser(), shlex.split(code_blocks(card, "sh")[1])[2:])[0]
    assert recipe.changed(mixed_precision="no") == Recipe.from_dict(read_record(".")["recipe"])


def test_the_card_accounts_for_what_was_read_and_names_no_skipped_file(tricore, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    rows = "".join(json.dumps({"body": x}) + "\n" for x in [*(f"Row {i * i:04}" for i in range(40)), "", None])
    (folder / "rows.jsonl").write_text(rows)
    (folder / "secret.txt").write_text("\n")
    tricore("train", "--text", folder, *TINY, "--steps=1", "--output_dir", tmp_path / "run")
    card, data = (tmp_path / "run/README.md").read_text("utf-8"), read_record(tmp_path / "run")["data"]
    assert "- Read: 40 documents of 320 bytes in all, from 1 file, column `body`. Skipped 2 rows" in card
    assert "Skipped 1 file" in card
    assert f"{data['training_tokens']} to train on, and {data['held_out_tokens']} held out" in card
    assert "secret" not in card
