"""Trains the recipes for MQAR, for the tracks without roles and for sixteen hops, and draws the results."""

from pathlib import Path

from evaluation.hard_tasks.experiments import experiments
from evaluation.hard_tasks.runner import run_experiment
from evaluation.report import write_report
from tricore_hf.commands.parser import run_command


def main(
    output_dir: Path = Path("runs/hard_tasks"), only: list[str] | None = None, seeds: list[int] | None = None
) -> None:
    """Run the experiments. Runs that the records already hold are skipped.

    Args:
        output_dir: The folder for the records and the report.
        only: Only these experiments, as in `--only [no_roles_infix,mqar_64]`.
        seeds: These seeds, in place of each experiment's own.
    """
    known = experiments()
    if unknown := set(only or ()) - set(known):
        raise ValueError(f"There is no experiment {unknown.pop()!r}. The experiments are {', '.join(known)}.")
    for name in only or known:
        recipe, own_seeds = known[name]
        run_experiment(output_dir / "hard_tasks.jsonl", name, recipe, seeds or own_seeds)
    print(f"Wrote {write_report(output_dir)}")


if __name__ == "__main__":
    run_command("python -m evaluation.hard_tasks", main)
