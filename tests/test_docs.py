"""The examples in the README and the docs run as printed."""

import re
import shlex
from pathlib import Path

import pytest

from tests.train.conftest import TEXT
from tricore_hf.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def run_python_examples(page):
    examples, names = blocks(page, "python"), {}
    assert examples
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{page}, example {number}", "exec"), names)


@pytest.mark.parametrize(
    ("page", "libraries"),
    [
        ("ecosystem", ["lm_eval", "onnxruntime", "onnxscript", "peft", "trl"]),
        ("generation", []),
        ("model", ["tricore"]),
        ("tracks", ["evaluate"]),
        ("training", []),
    ],
)
def test_the_examples_run_in_order(page, libraries, tmp_path, monkeypatch):
    for library in libraries:
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    run_python_examples(f"docs/{page}.md")


def test_the_readme_runs_with_a_shorter_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT, encoding="utf-8")
    for line in "".join(blocks("README.md", "bash")).splitlines():
        program, command, *options = shlex.split(line)
        assert program == "tricore"
        main([command, *options, *(["--steps=3"] if command == "train" else [])])
    run_python_examples("README.md")
    assert capsys.readouterr().out.count("ROMEO:") == 2
    assert Path("state.safetensors").exists()
