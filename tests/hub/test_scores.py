"""Scores stay on a card only beside the weights that earned them, in the folder and on the Hub."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.hub.conftest import REPO, contents, pushed_card, without_digests
from tricore_hf.train.record import read_record

MINE = "\r\nMy own words.\r\n\r\n| My table |\r\n|---|\r\n"


@pytest.fixture
def shows_scores(run):
    loss = f"{read_record(run)['metrics']['loss']:.4f}"

    def check(card):
        assert (loss in card.text) == (card.data.eval_results is not None)
        return loss in card.text

    return check


def other_model(run):
    model = AutoModelForCausalLM.from_pretrained(run)
    model.lm_head.weight.data = 3 * model.lm_head.weight.data
    return model


def copy_other_weights_into(run):
    other_model(run).save_pretrained(run.parent / "other")
    shutil.copy(run.parent / "other/model.safetensors", run)


@pytest.mark.parametrize("is_old", [False, True])
def test_saving_other_weights_into_a_run_removes_its_scores_and_nothing_else(run, shows_scores, is_old):
    if is_old:
        without_digests(run)
    card = run / "README.md"
    card.write_bytes(before := card.read_bytes().replace(b"tags:", b"license: mit # mine\ntags:") + MINE.encode())
    AutoModelForCausalLM.from_pretrained(run).save_pretrained(run)
    assert card.read_bytes() == before
    other_model(run).save_pretrained(run)
    assert not shows_scores(ModelCard.load(card))
    assert "the weights have changed" in card.read_text("utf-8")
    assert b"license: mit # mine\n" in card.read_bytes()
    assert card.read_bytes().endswith(before[before.index(b"## Data") :])


@pytest.mark.parametrize("way", ["command", "with a baseline", "python"])
def test_weights_that_were_copied_into_a_run_are_pushed_without_its_scores(hub, runs, run, tricore, shows_scores, way):
    tricore("push", run, REPO)
    assert shows_scores(pushed_card(hub))
    copy_other_weights_into(run)
    before = contents(run)
    if way == "python":
        AutoModelForCausalLM.from_pretrained(run).push_to_hub(REPO)
    else:
        tricore("push", run, REPO, *["--baseline", runs / "text_gpt2"] * (way != "command"))
    assert not shows_scores(pushed_card(hub))
    assert contents(run) == before


@pytest.mark.parametrize("way", ["push_to_hub", "from the hub", "save_pretrained"])
def test_the_card_on_the_hub_loses_its_scores_with_its_weights(hub, run, tricore, shows_scores, way):
    tricore("push", run, REPO)
    hub.repositories[REPO].files["README.md"] += b"\nWritten on the Hub."
    (run / "README.md").write_text("My own notes.")
    if way == "save_pretrained":
        other_model(run).save_pretrained(run, push_to_hub=True, repo_id=REPO)
    else:
        other_model(run if way == "push_to_hub" else REPO).push_to_hub(REPO)
    assert not shows_scores(pushed_card(hub))
    assert pushed_card(hub).text.endswith("Written on the Hub.")
    assert (run / "README.md").read_text() == "My own notes."


def test_trainer_leaves_no_earlier_scores(hub, run, tricore, shows_scores):
    tricore("push", run, REPO)
    settings = TrainingArguments(run, max_steps=1, hub_model_id=REPO, save_strategy="no", use_cpu=True, report_to=[])
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(run), settings, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    assert not shows_scores(ModelCard.load(run / "README.md"))
    trainer.push_to_hub()
    assert not pushed_card(hub).data.eval_results


@pytest.mark.parametrize(("change", "stay"), [("nothing", True), ("weights", False), ("data", False)])
def test_a_run_without_a_digest_is_scored_again(hub, run, tricore, shows_scores, change, stay):
    if change == "weights":
        copy_other_weights_into(run)
    if change == "data":
        record = read_record(run)
        record["recipe"]["text"] = str(run / "gone.txt")
        (run / "run.json").write_text(json.dumps(record))
    without_digests(run)
    tricore("push", run, REPO)
    assert shows_scores(pushed_card(hub)) == stay


def test_python_does_not_vouch_for_scores_without_a_digest(hub, run, shows_scores):
    without_digests(run)
    AutoModelForCausalLM.from_pretrained(run).push_to_hub(REPO)
    assert not shows_scores(pushed_card(hub))
    assert "not known to hold" in pushed_card(hub).text


def test_resuming_a_finished_run_reports_no_scores_of_other_weights(run, tricore):
    assert "loss" in tricore("train", "--resume", "--output_dir", run)
    copy_other_weights_into(run)
    with pytest.raises(SystemExit, match=r"weights in .* have changed"):
        tricore("train", "--resume", "--output_dir", run)
