"""Measurements on disk: one JSON object per line."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from tricore_hf.train.files import staging

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "evaluation" / "results"
DOCS = ROOT / "docs"
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def write_rows(path: Path, rows: list[Row]) -> None:
    """Replaces the file in one step, so that an interruption loses nothing that was finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with staging(path.parent) as scratch:
        (scratch / path.name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def add_row(path: Path, row: Row) -> None:
    """Safe while other processes add theirs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        write_rows(path, [*read_rows(path), row])


def thinned(history: list[Row]) -> list[Row]:
    """About ten of a run's reports, evenly spaced."""
    return history[:: max(1, len(history) // 10)]
