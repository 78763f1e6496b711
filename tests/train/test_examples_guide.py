"""The guide to examples runs as printed, with less data and fewer steps."""

import re
import shlex
from pathlib import Path

from tests.train.example_rows import PROSE
from tricore_hf.cli import main

GUIDE = Path(__file__).parents[2] / "docs" / "examples.md"


def test_the_guide_runs_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(PROSE, encoding="utf-8")
    for language, block in re.findall(r"^```(python|bash)\n(.*?)^```", GUIDE.read_text("utf-8"), re.S | re.M):
        if language == "python":
            exec(block.replace("5000", "50").replace("1000", "3"), {})
            continue
        for program, command, *options in map(shlex.split, block.replace("\\\n", "").splitlines()):
            assert program == "tricore"
            main([command, *options, *["--steps=4", "--batch_size=1", "--evaluations=0"] * (command == "train")])
    assert len(Path("predictions.jsonl").read_text("utf-8").splitlines()) == 3
    assert "buried_exact_match" in capsys.readouterr().out
