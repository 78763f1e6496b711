"""Finds the steps that each model needs, or times those steps, and draws the results."""

from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.command import run_command
from evaluation.language.definition import Precision, describe_corpus
from evaluation.runner import Runner
from evaluation.time_to_loss.definition import MODELS, STUDY, SWEPT


def main(
    text: str,
    validation_text: str,
    output_dir: Path = Path("runs/time_to_loss"),
    mixed_precision: Precision = "bf16",
    timing: bool = False,
    **options: Any,
) -> None:
    """Run the study. Runs that the records already hold are skipped.

    Args:
        text: The corpus to train on. Its end is held out, to choose the learning rates.
        validation_text: The text on which the loss is to be reached.
        output_dir: The folder for the records and the pages.
        mixed_precision: Choose no on a CPU without bf16 instructions.
        timing: Train nothing, and time each model's step on this machine.
    """
    setup = describe_corpus("books", "cpu", text, validation_text, mixed_precision)
    runner = Runner(STUDY, [setup], output_dir, **options)
    if timing:
        runner.time([f"{model}:{SWEPT}" for model in MODELS])
    else:
        runner.train()
    if STUDY.comparisons(output_dir):  # the steps may be timed first
        report.main(output_dir)


if __name__ == "__main__":
    run_command("time_to_loss", main)
