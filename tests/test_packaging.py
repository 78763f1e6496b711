"""The wheel holds all that training and generation need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.train.conftest import TEXT, TINY

ROOT = Path(__file__).parents[1]
# One process for all the commands, each through the installed script, since importing torch takes most of the time.
COMMANDS = """
import runpy, shlex, sys
import tricore_hf
print(tricore_hf.__file__)
for line in sys.argv[1:]:
    sys.argv = shlex.split(line)
    try:
        runpy.run_path("site/bin/tricore", run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, stop.code
outside = [x for x in sys.modules if x.startswith("tricore_hf") and "/site/" not in sys.modules[x].__file__]
assert not outside, outside
"""


def python(*arguments, **settings):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, errors="replace", **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_installed_wheel_trains_and_generates(tmp_path):
    # Built from a copy: setuptools would otherwise pack what earlier builds left in the checkout.
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "tricore_hf", source / "tricore_hf", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    python("-m", "pip", "install", *offline, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    packed, written = ({x.relative_to(root) for x in root.glob("tricore_hf/**/*")} for root in (site, source))
    assert packed == written
    for git in (["init"], ["add", "tricore_hf", "pyproject.toml", "README.md", "LICENSE"], ["commit", "-m", "Test"]):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=", *git], cwd=source, check=True)
    python(
        "-m", "pip", "install", *offline, "--no-compile", "--target", tmp_path / "from_git", f"git+{source.as_uri()}"
    )
    assert {x.relative_to(tmp_path / "from_git") for x in tmp_path.glob("from_git/tricore_hf/**/*")} == packed
    shutil.rmtree(source)

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    commands = [
        "tricore train --track infix --steps 3 --model.hidden_size 16 --evaluations 0 --output_dir track",
        "tricore generate track --prompt 'LET a1 = v2 ; RET a1 ='",
        f"tricore train --config text_cpu_gpt2 --text text.txt --steps 1 {' '.join(TINY)} --output_dir shipped",
        f"tricore train --text text.txt --steps 3 {' '.join(TINY)} --output_dir text",
        "tricore generate text --prompt 'Line 1' --max_new_tokens 3",
    ]
    # The torch backend, so that a new copy of the kernels need not be compiled.
    environment = os.environ | {"PYTHONPATH": str(site), "TRICORE_BACKEND": "torch", "HF_HUB_OFFLINE": "1"}
    printed = python("-c", COMMANDS, *commands, cwd=tmp_path, env=environment)
    assert printed.startswith(str(site))
    assert "\nLET a1 = v2 ; RET a1 = " in printed
    assert "\nLine 1" in printed
    assert "# TriCore on infix" in (tmp_path / "track" / "README.md").read_text(encoding="utf-8")
