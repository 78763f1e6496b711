import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from tests.hub.stand_in import StandInHub
from tests.train.conftest import TEXT, TINY, tricore  # noqa: F401
from tricore_hf.cli import main

TRACK = [
    "--track=mutation",
    "--steps=2",
    "--batch_size=4",
    "--model.hidden_size=16",
    "--evaluations=0",
    "--progress=no",
]
REPO = "someone/model"
GPT2 = ["--model.architecture=gpt2"]
# A name that means something to YAML, Markdown, Jinja and the shell.
AWKWARD_NAME = "it's `a`: {{ 1 + 1 }} | $(b) #<c>.txt"


def code_blocks(card, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", str(card), re.MULTILINE | re.DOTALL)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pushed_card(hub, name=REPO):
    return ModelCard(hub.repositories[name].files["README.md"].decode())


def without_digests(run):
    """Make it a run as version 0.1 wrote them."""
    card, record = (run / "README.md").read_text("utf-8"), json.loads((run / "run.json").read_bytes())
    (run / "README.md").write_text(re.sub("weights_digest: .*\n", "", card), "utf-8")
    (run / "run.json").write_text(json.dumps({name: x for name, x in record.items() if "digest" not in name}))


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    with StandInHub() as server:
        server.serve_this_process(monkeypatch, tmp_path_factory.mktemp("home"))
        yield server


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder with a text file and the runs track, track_gpt2, text and text_gpt2. Tests only read it."""
    folder = tmp_path_factory.mktemp("private_folder")
    (folder / AWKWARD_NAME).write_text(TEXT, encoding="utf-8")
    text = [f"--text={folder / AWKWARD_NAME}", *TINY, "--steps=2"]
    recipes = {"track": TRACK, "track_gpt2": TRACK + GPT2, "text": text, "text_gpt2": text + GPT2}
    for name, options in recipes.items():
        main(["train", *options, f"--output_dir={folder / name}"])
    return folder


@pytest.fixture
def run(runs, tmp_path):
    """A copy of the text run, in a folder whose name needs quoting."""
    return shutil.copytree(runs / "text", tmp_path / "my run's $folder")
