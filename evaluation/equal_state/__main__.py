"""Sweeps and trains each model on each task, and draws the results."""

from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.command import check_names, run_command
from evaluation.equal_state.definition import SHAPES, STUDY
from evaluation.runner import Runner


def main(
    output_dir: Path = Path("runs/equal_state"), tracks: list[str] | None = None, reduced: bool = False, **options: Any
) -> None:
    """Run the study. Runs that the records already hold are skipped.

    Args:
        output_dir: The folder for the records and the pages.
        tracks: Only these tracks, as in `--tracks [mutation,four_hop]`.
        reduced: Train MQAR on a quarter of the tokens and in fp32, which a CPU manages in hours.
    """
    check_names("track", tracks, SHAPES)
    setups = [{"track": x} | ({"reduced": True} if reduced and x == "mqar" else {}) for x in tracks or SHAPES]
    Runner(STUDY, setups, output_dir, **options).train()
    report.main(output_dir)


if __name__ == "__main__":
    run_command("equal_state", main)
