"""Writes that either finish or leave what was there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

STAGING_PREFIX = ".saving-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files, once all are written and on the disk, move into `folder`."""
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=STAGING_PREFIX) as scratch:
            yield Path(scratch)
            files = sorted(Path(scratch).iterdir())
            for file in files:
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            for file in files:
                file.replace(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write to {folder}, where nothing was lost: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` once it is written."""
    with staging(path.parent) as scratch:
        yield scratch / path.name
