"""Writes that either finish or leave what was there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

STAGING_PREFIX = ".saving-"


@contextmanager
def staging(folder: Path, seal: str | None = None) -> Iterator[Path]:
    """A scratch folder whose files, once all are written and on the disk, move into `folder`.

    The file named `seal` is absent from `folder` while the others move, so it never vouches for a mix of old and new.
    """
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=STAGING_PREFIX) as name:
            scratch = Path(name)
            (usual := scratch / "mode").touch()  # safetensors makes files that only their owner can read
            mode = usual.stat().st_mode
            usual.unlink()
            yield scratch
            files = sorted(scratch.iterdir(), key=lambda file: file.name == seal)
            for file in files:
                file.chmod(mode)
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if seal is not None:
                (folder / seal).unlink(missing_ok=True)
            for file in files:
                file.replace(folder / file.name)
    except Exception as error:
        if isinstance(error, OSError | SafetensorError) or type(error) is Exception:  # the last is `tokenizers`'
            raise OSError(f"Could not write to {folder}, where nothing was lost: {error}") from error
        raise
