"""Trains the recipes for MQAR, for the tracks without roles and for sixteen hops, and draws the results."""

from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.command import check_names, run_command
from evaluation.hard_tasks.definition import EXPERIMENTS, STUDY
from evaluation.runner import Runner


def main(output_dir: Path = Path("runs/hard_tasks"), only: list[str] | None = None, **options: Any) -> None:
    """Run the experiments. Runs that the records already hold are skipped.

    Args:
        output_dir: The folder for the records and the pages.
        only: Only these experiments, as in `--only [no_roles_infix,mqar_64]`.
    """
    check_names("experiment", only, EXPERIMENTS)
    Runner(STUDY, [{"name": name} for name in only or EXPERIMENTS], output_dir, **options).train()
    report.main(output_dir)


if __name__ == "__main__":
    run_command("hard_tasks", main)
