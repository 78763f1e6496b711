"""Pushing, always to the stand-in Hub."""

import shlex
import subprocess
import sys

import pytest
import torch
from datasets import load_dataset
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from tests.hub.conftest import AWKWARD_NAME, TRACK, code_blocks
from tests.hub.stand_in import Repository
from tests.train.conftest import TEXT, TINY
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.train.record import read_record

REPO = "someone/model"
WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(dict.fromkeys(["tricore_hf", "numba", "triton", "accelerate", "datasets"]))
{usage}
import torch
torch.save([output, model(output).logits], "results.pt")
type(model).from_pretrained(sys.argv[1]).push_to_hub("someone/copy")
"""


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pushed_card(hub, name=REPO):
    return ModelCard(hub.repositories[name].files["README.md"].decode())


def suggested_command(refusal):
    program, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert program == "tricore"
    return arguments


def assert_holds_the_run(hub, name, run):
    files = hub.repositories[name].files
    assert sorted(files) == read_record(run)["files"]
    assert files["model.safetensors"] == (run / "model.safetensors").read_bytes()
    card = pushed_card(hub, name)
    assert f'source = "{name}"' in card.text
    assert f"tricore generate {name} " in card.text
    assert card.data.eval_results == ModelCard.load(run / "README.md").data.eval_results
    assert not [file for file, content in files.items() if str(run.parent).encode() in content]


def test_a_pushed_run_works_as_its_card_says_without_the_package(hub, runs, tricore, tmp_path):
    run = runs / "track"
    assert tricore("push", run, REPO) == f"Pushed to {hub.url}/{REPO}, which is private.\n"
    card = pushed_card(hub)
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE.format(usage=code_blocks(card, "python")[0]), run]
    result = subprocess.run(command, cwd=tmp_path, env=hub.environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    output, logits = torch.load(tmp_path / "results.pt")
    torch.testing.assert_close(logits, AutoModelForCausalLM.from_pretrained(run)(output).logits, atol=1e-4, rtol=1e-4)
    assert tricore(*shlex.split(code_blocks(card, "sh")[0])[1:]).endswith(f"= {result.stdout}")
    assert_holds_the_run(hub, "someone/copy", run)


def test_only_the_models_files_leave_the_folder(hub, runs, run, tricore):
    (run / "logs").mkdir()
    for name in ("notes.txt", "checkpoint.safetensors", "logs/events", "mine.py"):
        (run / name).write_text("private")
    with (run / "README.md").open("a") as card:
        card.write("\nMy own words.")
    before = contents(run)
    tricore("push", run, "model")
    assert_holds_the_run(hub, REPO, run)
    assert pushed_card(hub).text.endswith("My own words.")
    everything = b"".join(hub.repositories[REPO].files.values())
    assert runs.name.encode() not in everything
    assert b"brown fox" not in everything
    assert contents(run) == before


def test_training_pushes_no_path_of_its_text_or_tokenizer(hub, tricore, tmp_path):
    byte_tokenizer().train_new_from_iterator([TEXT], 270).save_pretrained(tmp_path / "words")
    (tmp_path / AWKWARD_NAME).write_text(TEXT, encoding="utf-8")
    data = ["--text", tmp_path / AWKWARD_NAME, "--tokenizer", tmp_path / "words"]
    tricore("train", *data, *TINY, "--steps=1", "--output_dir", tmp_path / "run", "--push_to_hub", REPO)
    assert_holds_the_run(hub, REPO, tmp_path / "run")
    assert hub.repositories[REPO].private


def test_resuming_a_finished_run_still_pushes(hub, runs, tricore):
    tricore("train", *TRACK, "--output_dir", runs / "track", "--resume", "--push_to_hub", REPO, "--public")
    assert_holds_the_run(hub, REPO, runs / "track")
    assert not hub.repositories[REPO].private


def test_an_existing_repository_keeps_its_visibility(hub, run, tricore):
    hub.repositories |= {"someone/closed": Repository(private=True), "someone/open": Repository(private=False)}
    assert tricore("push", run, "someone/closed", "--public").endswith("which is private.\n")
    with pytest.raises(SystemExit, match="is public, so nothing was uploaded") as refusal:
        tricore("push", run, "someone/open")
    assert hub.repositories["someone/open"].files == {}
    assert tricore(*suggested_command(refusal)).endswith("which is public.\n")
    assert_holds_the_run(hub, "someone/open", run)


@pytest.mark.parametrize("command", [["train", *TRACK], ["data"]], ids=["train", "data"])
@pytest.mark.parametrize(("repo", "token", "cause"), [("a/b/c", "hf_dummy", "Repo id"), (REPO, "", "hf auth login")])
def test_a_push_that_cannot_work_is_refused_before_the_work(
    tricore, tmp_path, monkeypatch, command, repo, token, cause
):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SystemExit, match=cause):
        tricore(*command, "--output_dir", tmp_path / "out", "--push_to_hub", repo)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["storage limit", "Invalid token", "Connection refused"])
def test_a_failed_push_loses_nothing_and_prints_the_command_that_retries(hub, runs, run, tricore, monkeypatch, fault):
    before = contents(run)
    with monkeypatch.context() as patch:
        if fault == "storage limit":
            patch.setattr(hub, "refuses_commits", True)
        elif fault == "Invalid token":
            patch.setenv("HF_TOKEN", "hf_expired")
        else:
            with type(hub)() as stopped:
                patch.setattr("huggingface_hub.constants.ENDPOINT", stopped.url)
        with pytest.raises(SystemExit, match=fault) as refusal:
            tricore("push", run, REPO, "--public", "--baseline", runs / "text_gpt2")
    assert contents(run) == before
    assert tricore(*suggested_command(refusal)).endswith("which is public.\n")
    results = {x.metric_type: x.metric_value for x in pushed_card(hub).data.eval_results}
    assert results["baseline_loss"] == round(read_record(runs / "text_gpt2")["metrics"]["loss"], 6)


def test_a_wrong_folder_or_baseline_creates_no_repository(hub, runs, run, tricore):
    with pytest.raises(SystemExit, match="not a finished training run"):
        tricore("push", runs, REPO)
    with pytest.raises(SystemExit, match="baseline ran on other data"):
        tricore("push", run, REPO, "--baseline", runs / "track_gpt2")
    (run / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"model\.safetensors"):
        tricore("push", run, REPO)
    assert hub.repositories == {}


def test_the_tracks_are_one_dataset_and_a_failed_push_is_retried(hub, tricore, tmp_path, monkeypatch):
    tracks, export = ["infix", "mutation"], tmp_path / "my tracks"
    monkeypatch.setattr("tricore_hf.commands.data.TRACKS", tracks)
    hub.refuses_commits = True
    with pytest.raises(SystemExit, match="The push failed") as refusal:
        tricore("data", "--output_dir", export, "--train_size", 5, "--push_to_hub", "someone/tracks")
    hub.refuses_commits, exported = False, set(contents(export))
    (export / "infix" / "mine.parquet").write_text("private")
    tricore(*suggested_command(refusal))
    repository = hub.repositories["datasets/someone/tracks"]
    assert repository.private
    assert set(repository.files) == exported

    variables = {}
    exec(code_blocks(repository.files["README.md"].decode(), "python")[0], variables)
    assert variables["source"] == "someone/tracks"
    assert variables["dataset"]["train"][:] == load_dataset(str(export), "infix")["train"][:]
    mutation = load_dataset("someone/tracks", "mutation")
    assert mutation.num_rows == {"train": 5, "validation": 256, "test": 2048}
    assert "hot" in mutation["test"].features


def test_push_to_hub_takes_the_tokenizer_and_the_card_along(hub, run):
    AutoModelForCausalLM.from_pretrained(run).push_to_hub(REPO, private=True, tags=["mine"])
    assert_holds_the_run(hub, REPO, run)
    assert pushed_card(hub).data.tags == ["tricore", "mine"]


def test_changed_weights_do_not_get_the_old_scores_or_replace_a_pushed_tokenizer(hub, run):
    model = AutoModelForCausalLM.from_pretrained(run)
    model.lm_head.weight.data += 1
    model.push_to_hub(REPO)
    files = hub.repositories[REPO].files
    assert sorted(files) == read_record(run)["files"]
    assert pushed_card(hub).data.eval_results is None
    files["tokenizer_config.json"] = b"{}"
    model.push_to_hub(REPO)
    assert files["tokenizer_config.json"] == b"{}"


def test_a_model_that_was_never_loaded_takes_nothing_from_the_working_folder(hub, run, monkeypatch):
    monkeypatch.chdir(run)
    config = AutoModelForCausalLM.from_pretrained(run).config
    config.name_or_path = ""
    AutoModelForCausalLM.from_config(config).push_to_hub(REPO)
    assert set(read_record(run)["files"]) - set(hub.repositories[REPO].files) == {
        "tokenizer.json",
        "tokenizer_config.json",
    }
