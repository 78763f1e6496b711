"""Writes that either finish or leave what was there, and that replace nobody else's files."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
            files = sorted((x for x in scratch.rglob("*") if x.is_file()), key=lambda file: file.name == seal)
            for file in files:
                file.chmod(mode)
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if seal is not None:
                (folder / seal).unlink(missing_ok=True)
            for file in files:
                (target := folder / file.relative_to(scratch)).parent.mkdir(exist_ok=True)
                file.replace(target)
    except FileExistsError:
        raise
    except Exception as error:
        if isinstance(error, OSError | SafetensorError) or type(error) is Exception:  # the last is `tokenizers`'
            raise OSError(f"Could not write to {folder}, where nothing was lost: {error}") from error
        raise


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _receipt(path: Path, command: str) -> Path:
    """Holds the digest of what a command last wrote to a path. It lies in the cache, and not among the user's files."""
    from huggingface_hub import constants

    name = hashlib.sha256(os.fsencode(f"{command} {path.parent.resolve() / path.name}")).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "tricore", "outputs", name)


def check_output(path: str | Path, command: str, overwrite: bool = False) -> Path:
    """Raise unless the path is free, holds just what this command last wrote there, or may be overwritten."""
    path = Path(path).expanduser()
    if not path.exists():
        return path
    if not path.is_file():
        raise FileExistsError(f"{path} is a folder or a device. Name a file with --output.")
    if overwrite or not path.stat().st_size:
        return path
    receipt = _receipt(path, command)
    if not (receipt.is_file() and receipt.read_text(encoding="ascii") == file_digest(path)):
        raise FileExistsError(
            f"{path} already exists, and is not as `tricore {command}` wrote it. "
            "Choose another --output, or add --overwrite to replace it."
        )
    return path


@contextmanager
def output_file(path: str | Path, command: str, overwrite: bool = False) -> Iterator[Path]:
    """A scratch path for a command's output. That file, and any written beside it, move in if `check_output` agrees."""
    path = check_output(path, command, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with staging(path.parent) as scratch:
        yield scratch / path.name
        written = {check_output(path.parent / x.name, command, overwrite): file_digest(x) for x in scratch.iterdir()}
    for file, digest in written.items():
        note_output(file, command, digest)


def note_output(path: Path, command: str, digest: str | None = None) -> None:
    """Let the command replace this file later, for as long as it stays as it is."""
    with suppress(OSError):  # without a cache to write to, repeating the command needs --overwrite
        (receipt := _receipt(path, command)).parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(digest or file_digest(path), encoding="ascii")
