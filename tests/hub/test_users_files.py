"""No command destroys a file that it did not write, or progress that it was not told to drop."""

import os
import signal
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

from tests.hub.conftest import AWKWARD_NAME, contents, without_digests
from tests.train.conftest import TINY
from tricore_hf.cli import main
from tricore_hf.train.files import output_file
from tricore_hf.train.loop import Training
from tricore_hf.train.record import read_record


@pytest.fixture
def train(tricore, runs, run):
    return lambda *given: tricore("train", "--text", runs / AWKWARD_NAME, *TINY, "--output_dir", run, *given)


@pytest.fixture
def stop(train, monkeypatch):
    """Train until a signal arrives in the step of this index. Returns the steps that were taken."""

    def train_until(last, *options):
        taken, plain_step = [], Training.step

        def step(training, index):
            taken.append(index)
            if index == last:
                os.kill(os.getpid(), signal.SIGTERM)
            return plain_step(training, index)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):  # noqa: PT012
            patch.setattr(Training, "step", step)
            train("--steps=6", *options)
        return taken

    return train_until


@pytest.mark.parametrize(
    ("command", "name"),
    [("export", "model.safetensors"), ("export", "config.json"), ("export", "photo.png"), ("compare", "photo.png")],
)
def test_a_commands_output_does_not_replace_other_files(run, tricore, command, name):
    (run / "photo.png").write_text("mine")
    before = contents(run)
    with pytest.raises(SystemExit, match=f"{name} already exists.*--overwrite"):
        tricore(command, run, "--output", run / name)
    assert contents(run) == before


def write(path, text, command="export", overwrite=False):
    with output_file(path, command, overwrite) as scratch:
        scratch.write_text(text)


def test_only_a_commands_own_unedited_output_is_replaced_unasked(tmp_path):
    path = tmp_path / "new/model.onnx"
    write(path, "first")
    write(path, "second")
    with pytest.raises(FileExistsError):
        write(path, "third", command="inspect")
    assert path.read_text() == "second"
    path.write_text("edited")
    with pytest.raises(FileExistsError):
        write(path, "third")
    write(path, "third", overwrite=True)
    assert contents(tmp_path) == {"new/model.onnx": b"third"}
    with pytest.raises(FileExistsError, match="is a folder"):
        write(path.parent, "fourth", overwrite=True)


def test_the_external_data_of_a_large_export_does_not_replace_a_file(run, tricore, tmp_path, monkeypatch):
    def export_over_two_gigabytes(_, path):
        path.write_text("graph")
        Path(f"{path}.data").write_text("weights")

    monkeypatch.setattr("tricore_hf.onnx.export_onnx", export_over_two_gigabytes)
    monkeypatch.chdir(tmp_path)
    Path("model.onnx.data").write_text("mine")
    with pytest.raises(SystemExit, match=r"model\.onnx\.data already exists"):
        tricore("export", run)
    assert Path("model.onnx.data").read_text() == "mine"
    assert not Path("model.onnx").exists()
    tricore("export", run, "--overwrite")
    tricore("export", run)
    assert Path("model.onnx.data").read_text() == "weights"


def test_an_untouched_run_is_replaced_without_a_trace(run, train):
    train("--steps=3", "--overwrite")
    assert {x for x in contents(run) if x != ".saving-lock"} == {*read_record(run)["files"], "run.json"}


@pytest.mark.parametrize("how", ["overwrite", "resume", "old run"])
def test_an_edited_card_stays_without_the_earlier_scores(run, train, stop, how):
    if how == "old run":
        without_digests(run)
        os.utime(run / "run.json", (1, 1))
    if how == "resume":
        stop(1, "--overwrite")
    (run / "README.md").write_bytes(edited := (run / "README.md").read_bytes() + b"My own words.")
    train("--steps=6", "--resume" if how == "resume" else "--overwrite")
    card = ModelCard.load(run / "README.md")
    assert card.text.endswith("My own words.")
    assert card.data.eval_results is None
    assert ModelCard.load(run / "README.new.md").data.weights_digest == read_record(run)["weights_digest"]
    assert (run / "kept-1/README.md").read_bytes() == edited
    (run / "README.new.md").replace(run / "README.md")
    train("--steps=1", "--overwrite")
    assert ModelCard.load(run / "README.md").data.weights_digest == read_record(run)["weights_digest"]
    assert not (run / "kept-2").exists()


def test_a_copied_run_without_digests_loses_no_edit_to_its_card(run, train):
    (run / "README.md").write_text("My own words.")
    without_digests(run)  # its record is now the newer file
    train("--steps=1", "--overwrite")
    assert contents(run / "kept-1") == {"README.md": b"My own words."}


def test_weights_and_tokenizer_files_that_the_user_put_there_are_set_aside(run, train):
    mine = {"model.safetensors": b"tuned", "added_tokens.json": b'{"<a>": 257}', "block_tricore.py": b"# edited"}
    for name, content in mine.items():
        (run / name).write_bytes(content)
    train("--steps=1", "--overwrite")
    assert contents(run / "kept-1") == mine
    assert not (run / "added_tokens.json").exists()


def test_a_users_file_is_not_taken_for_the_runs_checkpoint(run, train):
    save_file({"mine": torch.ones(1)}, run / "checkpoint.safetensors")
    before = contents(run)
    with pytest.raises(SystemExit, match=r"checkpoint\.safetensors is not a run's"):
        train("--steps=1", "--overwrite")
    assert contents(run) == before


def test_a_crash_while_replacing_does_not_pass_the_earlier_files_off_as_the_users(run, train, monkeypatch):
    plain_replace = Path.replace

    def replace(source, target):
        if target.name == "model.safetensors":
            raise KeyboardInterrupt
        return plain_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(Path, "replace", replace)
        train("--steps=3", "--overwrite")
    train("--steps=3", "--resume")
    assert {x for x in contents(run) if x != ".saving-lock"} == {*read_record(run)["files"], "run.json"}


def test_repeating_a_stopped_overwrite_goes_on_and_another_recipe_starts_afresh(stop):
    assert stop(1, "--overwrite") == [0, 1]
    assert stop(3, "--overwrite") == [2, 3]
    assert stop(1, "--overwrite", "--seed=1") == [0, 1]


@pytest.mark.parametrize("command", [["generate", "--prompt=a", "--max_new_tokens=1"], ["evaluate"]], ids=str)
def test_commands_say_that_they_use_the_earlier_model(run, stop, capsys, command):
    main([*command, str(run)])
    assert "earlier" not in capsys.readouterr().err
    stop(1, "--overwrite")
    main([*command, str(run)])
    assert capsys.readouterr().err.count("Using the earlier, finished model") == 1
