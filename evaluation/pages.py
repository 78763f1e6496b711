"""Markdown for the generated pages. Their prose is in templates/."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from evaluation.records import Row
from tricore_hf.train.card_text import code_span

_GENERATED = "<!-- `python -m evaluation.report` writes this page from evaluation/templates/{} and the records. -->"
_SMOKE = "\n\n**These are smoke runs of a few steps, and their scores mean nothing.**"


def render(name: str, /, **parts: object) -> str:
    folder = FileSystemLoader(Path(__file__).with_name("templates"))
    templates = Environment(loader=folder, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {x.__name__: x for x in (commits, origin, duration, size, spread, code_span)}
    templates.filters["count"] = "{:,}".format
    return templates.get_template(name).render(parts, table=table).strip() + "\n"


def write_page(path: Path, rows: Sequence[Row], name: str = "", /, **parts: object) -> None:
    """Fill a template, by default that of the same name. `rows` are the records that the page shows."""
    title, body = render(name or path.name, rows=rows, **parts).split("\n", 1)
    note = _GENERATED.format(name or path.name) + _SMOKE * any(row.get("smoke") for row in rows)
    path.write_text(f"{title}\n\n{note}\n{body}", encoding="utf-8")


def commits(rows: Iterable[Row]) -> str:
    hashes = dict.fromkeys((row["commit"] or "unknown").partition("-") for row in rows)
    return ", ".join(f"`{name[:7]}{dash}{state}`" for name, dash, state in hashes)


def origin(rows: Iterable[Row]) -> str:
    """Each machine, with its main libraries and the commits that ran on it."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        versions = ", ".join(f"{x} {row['versions'][x]}" for x in ("python", "torch", "transformers"))
        found.setdefault(f"{row['hardware'].replace(' 1 threads', ' 1 thread')} ({versions}", []).append(row)
    return " and ".join(f"{machine}; commit {commits(own)})" for machine, own in found.items())


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The mean, with the sample standard deviation where there are at least two values."""
    if not values:
        return "–"
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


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
    return f"{max(0, count):.0f} B"
