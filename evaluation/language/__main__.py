"""Trains TriCore and its peers on a corpus, and draws the results."""

from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.command import check_names, run_command
from evaluation.language.definition import PEERS, SETTINGS, STUDY, VARIANTS, Precision, Size, describe_corpus
from evaluation.runner import Runner
from evaluation.timing import default_device


def main(
    setting: str,
    text: str,
    validation_text: str | None = None,
    output_dir: Path = Path("runs/language"),
    size: Size | None = None,
    mixed_precision: Precision = "bf16",
    timing: bool = True,
    **options: Any,
) -> None:
    """Run the language study. Runs that the records already hold are skipped.

    Args:
        setting: nanogpt_cpu, nanogpt_gpu or books.
        text: The corpus, in any form that `tricore train --text` reads.
        validation_text: The text to report on. By default the last 10% of the corpus.
        output_dir: The folder for the records and the pages.
        size: The setting at full size, or reduced for a CPU. By default full where there is a GPU.
        mixed_precision: Choose no on a CPU without bf16 instructions.
        timing: Whether to time each arm's steps. Leave it for later while other work shares the machine.
    """
    check_names("setting", [setting], SETTINGS)
    size = size or ("cpu" if default_device().type == "cpu" else "full")
    setup = {"setting": setting, "size": size} | describe_corpus(setting, size, text, validation_text, mixed_precision)
    runner = Runner(STUDY, [setup], output_dir, **options)
    runner.train()
    if timing:
        runner.time(["tricore", *PEERS, *(x for x in VARIANTS if x != "half")])  # whose steps are TriCore's
    report.main(output_dir)


if __name__ == "__main__":
    run_command("language", main)
