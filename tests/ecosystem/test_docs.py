import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "libraries"),
    [
        ("ecosystem.md", ["lm_eval", "onnxruntime", "onnxscript", "peft", "trl"]),
        ("generation.md", []),
        ("model.md", ["tricore"]),
    ],
    ids=["ecosystem", "generation", "model"],
)
def test_the_examples_run_in_order(page, libraries, tmp_path, monkeypatch):
    for library in libraries:
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    examples, names = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.S | re.M), {}
    assert examples
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{page}, example {number}", "exec"), names)
