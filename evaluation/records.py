"""The store: measurements on disk, as one JSON object a line."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from tricore_hf.train.files import staging
from tricore_hf.train.record import commit, hardware, versions

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "evaluation" / "results"
DOCS = ROOT / "docs"
Row = dict[str, Any]


def provenance(device: torch.device, *more_packages: str) -> Row:
    return {"commit": commit(), "hardware": hardware(device), "versions": versions(*more_packages)}


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def write_rows(path: Path, rows: list[Row]) -> None:
    """Replaces the file in one step, so that an interruption loses nothing that was finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with staging(path.parent) as scratch:
        (scratch / path.name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def add_rows(path: Path, rows: list[Row], identity: Callable[[Row], object]) -> None:
    """They replace the stored rows of the same identity. Safe while other processes add theirs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replaced = list(map(identity, rows))
    with FileLock(path.with_name(f".{path.name}.lock")):
        write_rows(path, [row for row in read_rows(path) if identity(row) not in replaced] + rows)
