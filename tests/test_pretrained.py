"""The shipped reader, as its users load it and ask it."""

import io
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import tricore_hf
from tests.train.example_rows import PROSE
from training import demo
from tricore_hf import pretrained_path
from tricore_hf.cli import main

FOLDER = Path(pretrained_path("tricore-reader"))
FACTS = ["Sandra moved to the garden.", "Sandra took the football there.", "Sandra went to the office."]


def test_it_is_small_and_holds_the_code_that_a_save_writes(tmp_path):
    assert sum(x.stat().st_size for x in FOLDER.iterdir() if x.is_file()) < 4_000_000
    AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(tmp_path)
    written, shipped = ({x.name: x.read_bytes() for x in folder.glob("*.py")} for folder in (tmp_path, FOLDER))
    assert shipped == written
    assert shipped["modeling_tricore.py"] == Path(tricore_hf.__file__).with_name("modeling_tricore.py").read_bytes()


@pytest.mark.parametrize("options", [[], ["--quantize=int8"]], ids=str)
def test_it_answers_after_a_long_document(options, monkeypatch, capsys):
    document = "".join(f"{fact}\n{PROSE}\n" for fact in FACTS)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(document.encode())))
    main(["generate", "tricore-reader", "--file=-", "--prompt=Where is the football?", *options])
    assert capsys.readouterr().out.strip() == "office"


def test_the_demo_finds_its_facts(capsys):
    demo.read_a_long_text()
    assert capsys.readouterr().out.count("(right)") == len(demo.QUESTIONS)


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="The package has tricore-reader"):
        pretrained_path("tricore-writer")
