"""Slow results, kept on the disk for other processes and later runs.

An entry is a file of data and a JSON file that describes it and vouches for it. Anything in the folder may be deleted
at any time.
"""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from huggingface_hub import constants

_VERSION = 1  # raise it when the same input comes to give another result
_KEPT_SECONDS = 30 * 24 * 3600  # since an entry's last use
Details = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    file: IO[bytes]  # open, so that it outlives its name
    digest: str  # of the file
    details: Details


def cache_folder() -> Path:
    return Path(os.environ.get("TRICORE_CACHE") or Path(constants.HF_HOME, "tricore")).expanduser()


def _json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _file_digest(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _open_entry(stem: Path, digest: str | None = None) -> Entry | None:
    """None unless both files are there and whole, and the data has any digest that is asked for."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(stem.with_suffix(".json").read_bytes())
        if note["check"] == _json_digest([note["digest"], note["details"]]) and digest in (None, note["digest"]):
            file = stem.with_suffix(".data").open("rb")
            if _file_digest(file) == note["digest"]:
                with suppress(OSError):
                    os.utime(stem.with_suffix(".json"))
                return Entry(file, note["digest"], note["details"])
            file.close()
    return None


def find(kind: str, digest: str) -> Entry | None:
    """An entry by the digest of its data."""
    return next(filter(None, (_open_entry(x, digest) for x in cache_folder().glob(f"{kind}-*.json"))), None)


def _lock(stem: Path) -> FileLock:
    return FileLock(stem.with_suffix(".lock"), mode=0o600)


def _sweep(folder: Path, kind: str) -> None:
    """Remove entries that have long been unused, and what killed processes left."""
    files = folder.glob(f"{kind}-{'[0-9a-f]' * 32}.*")
    for stem in {x.with_suffix("") for x in files if x.suffix in (".data", ".partial")}:
        with suppress(OSError), _lock(stem).acquire(timeout=0):
            stem.with_suffix(".partial").unlink(missing_ok=True)
            note = stem.with_suffix(".json")
            if not note.exists() or time.time() - note.stat().st_mtime > _KEPT_SECONDS:
                note.unlink(missing_ok=True)
                stem.with_suffix(".data").unlink(missing_ok=True)


@contextmanager
def _explaining_writes(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room there, set TRICORE_CACHE to another folder, or read less with --text_max_tokens."
        raise OSError(f"Cannot keep the tokens in {folder}: {error}. {advice}") from error


def _fill(file: IO[bytes], make: Callable[[Callable[[bytes], None]], Details], folder: Path | str) -> Entry:
    digest = hashlib.sha256()

    def write(data: bytes) -> None:
        digest.update(data)
        with _explaining_writes(folder):
            file.write(data)
            file.flush()

    try:
        details = make(write)
    except BaseException:
        with suppress(OSError):  # closing tries the failed write again
            file.close()
        raise
    return Entry(file, digest.hexdigest(), details)


def temporary(make: Callable[[Callable[[bytes], None]], Details]) -> Entry:
    """An entry without a name, which goes however this process ends."""
    return _fill(tempfile.TemporaryFile(), make, tempfile.gettempdir())


def _create(path: Path) -> IO[bytes]:
    path.unlink(missing_ok=True)
    return open(path, "xb+", opener=lambda name, flags: os.open(name, flags, 0o600))


def cached(
    kind: str,
    key: Any,
    make: Callable[[Callable[[bytes], None]], Details],
    is_current: Callable[[], bool] = lambda: True,
) -> Entry:
    """The entry for a key. If there is none, one process makes it while the others wait on a lock.

    Args:
        kind: What the names of its files start with.
        key: Everything that decides the result, as JSON.
        make: Hands the data to the function that it is given, and returns the details.
        is_current: Whether the key still describes the input once `make` is done. If not, the entry is not kept.
    """
    folder = cache_folder()
    stem = folder / f"{kind}-{_json_digest([_VERSION, key])[:32]}"
    if entry := _open_entry(stem):
        return entry
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _sweep(folder, kind)
        lock = _lock(stem).acquire()
    except OSError as error:
        logging.getLogger(__name__).warning("Nothing is cached: %s. Set TRICORE_CACHE to another folder.", error)
        return temporary(make)
    with lock:
        if entry := _open_entry(stem):
            return entry
        partial = stem.with_suffix(".partial")
        try:
            with _explaining_writes(folder):
                file = _create(partial)
            entry = _fill(file, make, folder)
            note = {"digest": entry.digest, "details": entry.details}
            with suppress(OSError):  # the folder may be deleted or full by now, and this process has its result
                if is_current():
                    partial.replace(stem.with_suffix(".data"))
                    with _create(partial) as file:
                        file.write(json.dumps(note | {"check": _json_digest(list(note.values()))}, indent=1).encode())
                    partial.replace(stem.with_suffix(".json"))
        finally:
            partial.unlink(missing_ok=True)
    return entry
