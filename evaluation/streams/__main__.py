"""Measures scoring and many streams on the CPU."""

from functools import partial
from operator import itemgetter
from pathlib import Path

from evaluation.command import check_names, run_command
from evaluation.records import DOCS, RESULTS, add_rows, provenance
from evaluation.streams import crowd, report, scoring


def main(output_dir: Path = Path("runs/streams"), parts: list[str] | None = None, smoke: bool = False) -> None:
    """Measure each part, and replace its earlier rows.

    Args:
        output_dir: The folder for the records and the page. `evaluation/results` updates the project's own.
        parts: Which to run, of memory, speed, agreement and throughput. By default all. The last needs 10 GB.
        smoke: Use tiny sizes, to check that everything works.
    """
    known = {
        "memory": partial(scoring.memory, 0.01 if smoke else 100),
        "speed": partial(scoring.speed, *((100, 0.0) if smoke else (2**14, 2.0))),
        "agreement": partial(crowd.agreement, *((4, 100) if smoke else (1000, 1000))),
        "throughput": partial(crowd.throughput, *((4, 8, 0.0) if smoke else (1000, 4096, 3.0))),
    }
    check_names("part", parts, known)
    source = provenance(scoring.CPU) | {"smoke": smoke}
    for part in parts or known:
        print(part, *(rows := known[part]()), sep="\n    ", flush=True)
        add_rows(output_dir / "streams.jsonl", [{"part": part} | row | source for row in rows], itemgetter("part"))
    folder = DOCS / "results" if output_dir.resolve() == RESULTS else output_dir
    report.write(output_dir, folder / "streams.md")
    print(f"Wrote {folder / 'streams.md'}")


if __name__ == "__main__":
    run_command("streams", main)
