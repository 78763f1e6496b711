"""Markdown for the generated pages."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template

from evaluation.records import Row


def fill_template(path: Path, **parts: str) -> str:
    return Template(path.read_text(encoding="utf-8")).substitute(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:#.3g} {unit}"


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}".replace(".0 ", " ")
    return f"{count:.0f} B"


def machines(rows: Iterable[Row]) -> str:
    """Each distinct hardware with its library versions."""
    described = (f"{row['hardware']} ({', '.join(f'{k} {v}' for k, v in row['versions'].items())})" for row in rows)
    return "; ".join(dict.fromkeys(described))
