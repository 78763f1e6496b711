"""The source code that Python comes with, as text for the source_code track."""

import sysconfig
from pathlib import Path

import numpy as np


def python_source() -> dict[str, np.ndarray]:
    """The bytes of the running Python's top-level standard library modules, in the order of their names.

    The last 15% are held out: a third of them to choose settings on, and the rest to test.
    """
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    # sitecustomize is the installation's, not the library's.
    source = np.frombuffer(b"".join(x.read_bytes() for x in modules if x.stem != "sitecustomize"), np.uint8)
    parts = np.split(source, [int(0.85 * len(source)), int(0.9 * len(source))])
    return dict(zip(("train", "validation", "test"), parts, strict=True))
