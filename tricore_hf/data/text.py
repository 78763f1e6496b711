"""Text as bytes."""

import sysconfig
from pathlib import Path

import numpy as np


def read_text(path: str | Path) -> np.ndarray:
    """The bytes of a UTF-8 file, without a byte-order mark and with every line ended by a plain newline."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return np.frombuffer((text.removesuffix("\n") + "\n").encode(), np.uint8)


def python_source() -> dict[str, np.ndarray]:
    """The bytes of the running Python's top-level standard library modules, in the order of their names.

    The last 15% are held out: a third of them to choose settings on, and the rest to test.
    """
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    # sitecustomize is the installation's, not the library's.
    source = np.frombuffer(b"".join(x.read_bytes() for x in modules if x.stem != "sitecustomize"), np.uint8)
    parts = np.split(source, [int(0.85 * len(source)), int(0.9 * len(source))])
    return dict(zip(("train", "validation", "test"), parts, strict=True))
