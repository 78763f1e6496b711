"""The manual's examples run as printed, its links resolve, and its reference pages miss nothing."""

import importlib
import logging
import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from transformers import PreTrainedConfig

import tricore_hf
from tests.train.conftest import TEXT
from tricore_hf.cli import COMMANDS, main
from tricore_hf.data.tasks.task import HELD_OUT_SAMPLES
from tricore_hf.train.protocols import TEXT_MODEL

ROOT = Path(__file__).parents[1]
MARKDOWN = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
# The pages whose examples run, and the optional libraries that they need.
PAGES = {
    "README.md": [],
    "docs/comparing.md": [],
    "docs/data.md": [],
    "docs/ecosystem.md": ["lm_eval", "onnxruntime", "onnxscript", "peft", "sentence_transformers", "trl"],
    "docs/fine_tuning.md": [],
    "docs/generation.md": [],
    "docs/language.md": [],
    "docs/model.md": [],
    "docs/own_task.md": [],
    "docs/parts.md": [],
    "docs/pretrained.md": [],
    "docs/roles.md": [],
    "docs/state.md": [],
    "docs/tracks.md": ["evaluate"],
    "docs/training.md": [],
    "docs/tutorial.md": [],
}
# Their models have head sizes that no other test has, and compiling kernels for those would take longer than they run.
WITHOUT_KERNELS = {"docs/tracks.md", "docs/training.md"}
USERS_FILES = {
    "book.txt": TEXT,
    "letters.txt": "".join(f"Dear friend, on day {i} we sailed {i * i} miles.\n" for i in range(90)),
    "other.txt": "A page that no model here has been trained on.\n" * 3,
    "reviews.csv": "stars,body\n" + "".join(f"{i % 5},Review {i}: it does what it says.\n" for i in range(60)),
    "project/main.py": "".join(f"def times_{i}(x):\n    return {i} * x\n" for i in range(200)),
}


def read(page):
    return (ROOT / page).read_text("utf-8")


def commands_in(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with the files that the manual tells its reader to bring, in which every run is short."""
    monkeypatch.chdir(tmp_path)
    for name, text in USERS_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    monkeypatch.setattr("tricore_hf.train.loop.steps_within_epochs", lambda *_: 2)
    monkeypatch.setitem(TEXT_MODEL, "num_hidden_layers", 1)
    monkeypatch.setattr("tricore_hf.train.sources.tasks.ROWS_PER_BLOCK", 64)
    monkeypatch.setattr("tricore_hf.train.sources.tasks.SAMPLES_PER_SHAPE", 1)
    monkeypatch.setattr("tricore_hf.data.builders.DEFAULT_TRAIN_SIZE", 8)
    for split in HELD_OUT_SAMPLES:
        monkeypatch.setitem(HELD_OUT_SAMPLES, split, 4)
    yield
    sys.modules.pop("parity", None)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_in_order(page, reader, monkeypatch):
    for library in PAGES[page]:
        pytest.importorskip(library)
    if page in WITHOUT_KERNELS:
        monkeypatch.setenv("TRICORE_BACKEND", "torch")
    examples, names = [x for x in FENCE.findall(read(page)) if x[0] in ("python", "bash", "yaml")], {}
    assert examples
    warned = []  # Transformers' deprecations go through its logger
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, message, *args, **kwargs: warned.append(message))
    for number, (language, example) in enumerate(examples, 1):
        if file := re.match(r"# (\w+\.\w+)\n", example):
            Path(file[1]).write_text(example, encoding="utf-8")
        elif language == "python":
            exec(compile(example, f"{page}, example {number}", "exec"), names)
        else:
            for program, *arguments in commands_in(example):
                assert program == "tricore", "Mark a block that cannot run here as sh."
                main(arguments)
    assert [x for x in warned if "deprecated" in str(x)] == []


def test_every_option_that_the_manual_names_exists(capsys):
    """This also covers prose, and the commands that need the Hub or a GPU."""
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
    option = re.compile(r"(?<![\w-])--(?:model\.)?[a-z][a-z_]*[a-z]\b")
    known = set(option.findall(capsys.readouterr().out))
    of_other_programs = {
        "--config_file",
        "--num_processes",
        "--only",
        "--seeds",
        "--arms",
        "--tracks",
        "--size",
        "--repeats",
    }
    for page in (*PAGES, "docs/commands.md", "docs/configuration.md", "docs/formats.md", "docs/hub.md"):
        assert set(option.findall(read(page))) - known - of_other_programs <= {"--model"}, page


def anchors_of(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(path):
    """The file and the anchor of each relative link."""
    targets = map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", read(path))))
    return [((path.parent / x.path).resolve() if x.path else path, x.fragment) for x in targets if not x.scheme]


@pytest.mark.parametrize("path", MARKDOWN, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_resolve(path):
    dead = [(x, anchor) for x, anchor in links_of(path) if not x.exists() or (anchor and anchor not in anchors_of(x))]
    assert dead == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(ROOT.glob("docs/*.md")) - {page for page, _ in links_of(index)} == {index}


def first_cells(text):
    """The names in the first column of a page's tables."""
    return {name for cell in re.findall(r"^\| ([^|]*)", text, re.M) for name in re.findall(r"`([\w.]*\w)", cell)}


def test_the_api_page_has_every_public_name_and_no_other():
    exported, submodules = read("docs/api.md").split("## Submodules")
    assert first_cells(exported) == set(tricore_hf.__all__)
    assert first_cells(submodules)
    for module, _, name in (x.rpartition(".") for x in first_cells(submodules)):
        assert hasattr(importlib.import_module(f"tricore_hf.{module}"), name)


def test_the_configuration_page_has_every_field():
    own = {x.name for x in fields(tricore_hf.TriCoreConfig)} - {x.name for x in fields(PreTrainedConfig)}
    assert own <= first_cells(read("docs/configuration.md"))


def test_the_commands_page_has_every_command():
    assert set(re.findall(r"^\| `tricore (\w+)", read("docs/commands.md"), re.M)) == set(COMMANDS)
