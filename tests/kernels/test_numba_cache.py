"""The disk cache, tried in fresh processes on a copy of the kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tricore_hf

SCRIPT = """
import sys, torch
from tricore_hf import ops_tricore
from tricore_hf.kernels.numba_backend import trace_scan

for size in map(int, sys.argv[1:]):
    arguments = torch.randn(1, 3, 4, 1, size), torch.rand(1, 3, 1), torch.zeros(1, 1, size), torch.zeros(1, 3).byte()
    expected = ops_tricore.trace_scan(*arguments)
    actual = [torch.full_like(x, 9) for x in expected]
    trace_scan.forward(*arguments, *actual)
    assert all(torch.allclose(x, y, atol=1e-4) for x, y in zip(actual, expected))
"""


@pytest.fixture
def package(tmp_path):
    source, copy = Path(tricore_hf.__file__).parent, tmp_path / "tricore_hf"
    shutil.copytree(source / "kernels", copy / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "ops_tricore.py", copy)
    (copy / "__init__.py").touch()
    return copy


def start(package, *sizes):
    home = str(package.parent / "home")
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "NUMBA_CACHE_DIR": "", "HOME": home, "XDG_CACHE_HOME": home}
    command = [sys.executable, "-c", SCRIPT, *map(str, sizes)]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE, text=True)


def saves_and_loads(process):
    log, _ = process.communicate()
    assert process.returncode == 0
    return log.count("data saved"), log.count("data loaded")


def test_kernels_compiled_at_once_are_reused_until_a_helper_changes(package):
    processes = [start(package, size) for size in (4, 8)]
    assert [saves_and_loads(process) for process in processes] == [(1, 0), (1, 0)]
    assert saves_and_loads(start(package, 4, 8)) == (0, 2)
    with (package / "kernels/numba_backend/vectors.py").open("a") as helper:
        helper.write("# changed\n")
    assert saves_and_loads(start(package, 4)) == (1, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="the home folder does not follow HOME")
@pytest.mark.parametrize("has_home", [True, False])
def test_an_install_folder_that_cannot_be_written(package, has_home):
    # A file in a folder's place stops root too, which permissions would not.
    (package / "kernels/numba_backend/__pycache__").touch()
    if not has_home:
        (package.parent / "home").touch()
    assert saves_and_loads(start(package, 4)) == (int(has_home), 0)
