"""Pushing, always to the stand-in Hub."""

import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import load_dataset
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub.conftest import AWKWARD_NAME, REPO, TRACK, code_blocks, contents, pushed_card
from tests.hub.stand_in import Repository
from tests.train.conftest import TEXT, TINY
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.train.record import read_record

WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(dict.fromkeys(["tricore_hf", "numba", "triton", "accelerate", "datasets"]))
{usage}
import torch
torch.save([output, model(output).logits], "results.pt")
type(model).from_pretrained(sys.argv[1]).push_to_hub("someone/copy")
"""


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
    for name in (
        "notes.txt",
        "checkpoint.safetensors",
        "before_decay.safetensors",
        "vocab.txt",
        "logs/events",
        "mine.py",
    ):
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
    monkeypatch.setattr("tricore_hf.data.tasks.tracks.TRACKS", {name: TRACKS[name] for name in tracks})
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


PUSHES = {
    "command": lambda run, tricore: tricore("push", run, REPO),
    "push_to_hub": lambda run, _, **given: AutoModelForCausalLM.from_pretrained(run).push_to_hub(REPO, **given),
    "save_pretrained": lambda run, _, **given: AutoModelForCausalLM.from_pretrained(run).save_pretrained(
        run.parent / "saved", push_to_hub=True, repo_id=REPO, **given
    ),
}


@pytest.mark.parametrize("way", ["push_to_hub", "save_pretrained"])
def test_python_publishes_only_when_told(hub, run, way):
    PUSHES[way](run, None)
    assert hub.repositories.pop(REPO).private
    hub.repositories[REPO] = Repository(private=False)
    for given in ({}, {"private": True}):
        with pytest.raises(PermissionError, match="private=False"):
            PUSHES[way](run, None, **given)
    assert hub.repositories.pop(REPO).files == {}
    PUSHES[way](run, None, private=False)
    assert not hub.repositories[REPO].private
    assert_holds_the_run(hub, REPO, run)


@pytest.mark.parametrize("way", PUSHES)
def test_the_earlier_models_files_go_in_the_same_commit(hub, run, tricore, way):
    stale = ["added_tokens.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    stale += ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "old_tricore.py"]
    own = [".gitattributes", "LICENSE", "notes/config.json", "notes/old_tricore.py", "results.json"]
    hub.repositories[REPO] = repository = Repository(dict.fromkeys(stale + own, b"{}"), private=True)
    PUSHES[way](run, tricore)
    assert set(repository.files) == {*read_record(run)["files"], *own}
    assert repository.commits == 1


def test_a_pushed_tokenizer_stays_only_if_it_is_this_models(hub, runs, run, tricore):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    tokenizer.add_tokens(["<a>", "<b>"])
    model.lm_head.weight.data += 1
    tricore("push", runs / "track", REPO)
    model.push_to_hub(REPO)
    assert len(AutoTokenizer.from_pretrained(REPO)) == 257
    tokenizer.push_to_hub(REPO)
    model.push_to_hub(REPO)
    assert len(AutoTokenizer.from_pretrained(REPO)) == 257
    tokenizer.push_to_hub(REPO)
    model.resize_token_embeddings(259, mean_resizing=False)
    model.push_to_hub(REPO)
    assert len(AutoTokenizer.from_pretrained(REPO)) == 259


def cut(name, size):
    return lambda run: (run / name).write_bytes((run / name).read_bytes()[:size])


def reconfigured(old, new):
    return lambda run: (run / "config.json").write_text((run / "config.json").read_text().replace(old, new))


def with_another_token(run):
    tokenizer = AutoTokenizer.from_pretrained(run)
    tokenizer.add_tokens(["<a>"])
    tokenizer.save_pretrained(run)


def with_nan(run):
    weights = {name: x.clone() for name, x in load_file(run / "model.safetensors").items()}
    weights["model.norm.bias"][0] = torch.nan
    save_file(weights, run / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("model.safetensors", 1000), "weights in .* are truncated"),
        (cut("model.safetensors", -4), "weights in .* are truncated"),
        (with_nan, r"model\.norm\.bias in model\.safetensors is not finite"),
        (cut("config.json", 100), "config"),
        (reconfigured('"hidden_size": 32', '"hidden_size": 16'), "do not fit its config"),
        (reconfigured('"lookback": true', '"lookback": false'), "do not fit its config"),
        (cut("generation_config.json", 10), r"generation_config\.json is truncated"),
        (cut("tokenizer.json", 1000), "tokenizer in"),
        (cut("tokenizer_config.json", 10), "tokenizer in"),
        (lambda run: (run / "tokenizer.json").unlink(), "tokenizer in"),
        (with_another_token, "258 ids"),
        (cut("block_tricore.py", 20), r"block_tricore\.py is truncated"),
        (lambda run: (run / "ops_tricore.py").unlink(), r"ops_tricore\.py"),
    ],
)
def test_a_damaged_model_is_not_pushed(hub, run, tricore, damage, cause):
    damage(run)
    with pytest.raises(SystemExit, match=cause) as refusal:
        tricore("push", run, REPO)
    assert "\n" not in str(refusal.value)
    assert hub.repositories == {}


def test_python_does_not_push_diverged_weights_over_good_ones(hub, run):
    model = AutoModelForCausalLM.from_pretrained(run)
    model.push_to_hub(REPO)
    model.lm_head.weight.data = model.lm_head.weight.data * torch.inf
    with pytest.raises(ValueError, match="not finite"):
        model.push_to_hub(REPO)
    assert_holds_the_run(hub, REPO, run)


def test_any_transformers_folder_is_pushed_without_its_other_files(hub, run, tricore, tmp_path):
    AutoModelForCausalLM.from_pretrained(run).save_pretrained(folder := tmp_path / "trainer", max_shard_size="20KB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(run / name, folder)
    wanted = {*contents(folder), "README.md"}
    for name in ("training_args.bin", "optimizer.pt", "trainer_state.json"):
        (folder / name).write_text("private")
    tricore("push", folder, REPO)
    assert set(hub.repositories[REPO].files) == wanted
    greedy = ["--prompt=a", "--temperature=0", "--max_new_tokens=3"]
    assert tricore("generate", REPO, *greedy) == tricore("generate", run, *greedy)


@pytest.mark.parametrize(
    ("settings", "branch"),
    [
        ({"revision": "next"}, "next"),
        ({"create_pr": True}, "pull-request"),
        ({"revision": "next", "create_pr": True}, "pull-request"),
    ],
)
def test_python_pushes_to_a_branch_or_a_pull_request_and_leaves_main_alone(hub, run, settings, branch):
    model = AutoModelForCausalLM.from_pretrained(run)
    model.push_to_hub(REPO)
    repository = hub.repositories[REPO]
    repository.files["pytorch_model.bin"] = b"stale"
    before = dict(repository.files)
    model.lm_head.weight.data = 3 * model.lm_head.weight.data
    model.push_to_hub(REPO, **settings)
    assert repository.files == before
    pushed = repository.branches[branch].files
    assert sorted(pushed) == read_record(run)["files"]
    assert pushed["model.safetensors"] != before["model.safetensors"]
    assert b"No scores" in pushed["README.md"]


@pytest.mark.parametrize("arguments", [["push", "someone/typo", REPO], ["compare", "someone/typo"]])
def test_a_command_that_needs_a_folder_says_so_of_a_hub_name(tricore, arguments):
    with pytest.raises(SystemExit, match=r"No such folder: someone/typo\. .*on this machine"):
        tricore(*arguments)
