import os
import signal

import pytest

from tricore_hf.cli import main
from tricore_hf.train.loop import Training

TEXT = "".join(f"Line {i % 7}: the café's quick brown fox jumps.\n" for i in range(120))
TINY = ["--model.hidden_size=32", "--model.num_heads=2", "--model.num_hidden_layers=1", "--context=16", "--progress=no"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def tricore(capsys):
    """Run the command in this process, and return what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(x) for x in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def mutation_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutation")
    main(["train", "--track", "mutation", "--steps", "150", "--output_dir", str(folder), "--progress", "false"])
    return folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(tricore, text_file, run):
    return lambda *options: tricore("train", "--text", text_file, "--output_dir", run, *TINY, "--steps=12", *options)


@pytest.fixture
def before_step(monkeypatch):
    """Call `action(training)` once, before the step of that index."""
    actions, plain_step = {}, Training.step

    def step(training, index):
        actions.pop(index, lambda _: None)(training)
        return plain_step(training, index)

    monkeypatch.setattr(Training, "step", step)
    return actions.__setitem__


@pytest.fixture
def stopped(train, before_step, run):
    """The checkpoint of a run that was stopped after 5 steps."""
    before_step(4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        train()
    return run / "checkpoint.safetensors"
