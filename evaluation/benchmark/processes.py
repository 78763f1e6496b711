"""Runs other programs."""

import os
import subprocess
import sys

TRICORE = (sys.executable, "-m", "tricore_hf")


def output_of(*command: object, **environment: str) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=os.environ | environment)
    if done.returncode:
        raise ChildProcessError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout
