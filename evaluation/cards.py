"""Generates the cards of the project's own recipes from the records of real runs."""

from collections.abc import Iterator
from pathlib import Path

from evaluation.hard_tasks.report import runs_by_name
from evaluation.language.results import comparisons
from evaluation.records import RESULTS, ROOT, Row, read_rows
from evaluation.study.results import Results
from tricore_hf.cards import model_card
from tricore_hf.commands.parser import run_command


def _runs(records: Path) -> Iterator[tuple[str, Row, Row | None]]:
    """Each card's name, its run and its baseline."""
    study = Results(records)
    for track in study.tracks:
        if runs := study.runs(track, "default"):
            yield track, runs[0], next(iter(study.runs(track, "gpt2")), None)
    text = {row["recipe"]["model"]["architecture"]: row for row in read_rows(records / "text.jsonl")}
    if "tricore" in text:
        yield "text", text["tricore"], text.get("gpt2")
    for comparison in comparisons(records):
        if (runs := comparison.runs("tricore")) and not runs[0]["smoke"]:
            name = comparison.first["setting"] + ("_reduced" if comparison.is_reduced else "")
            yield name, runs[0], next(iter(comparison.runs("gpt2")), None)
    for name, runs in runs_by_name(records).items():
        yield name, runs[0], None


def main(records: Path = RESULTS, output_dir: Path = ROOT / "model_cards") -> None:
    """Write a card for each recipe that the records hold a run of.

    Args:
        records: The folder that holds the studies' records.
        output_dir: The folder for the cards.
    """
    for name, run, baseline in _runs(records):
        model_card(run, baseline, has_weights=False, name=name).save(path := output_dir / f"{name}.md")
        print(f"Wrote {path}")


if __name__ == "__main__":
    run_command("python -m evaluation.cards", main)
