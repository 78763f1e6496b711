"""Trains TriCore and its peers on a corpus, and draws the results."""

from pathlib import Path

from evaluation.language.runner import LanguageStudy
from evaluation.language.settings import SETTINGS, Precision, Size
from evaluation.report import write_report
from evaluation.timing import default_device
from tricore_hf.commands.parser import run_command


def main(
    setting: str,
    text: str,
    validation_text: str | None = None,
    output_dir: Path = Path("runs/language"),
    size: Size | None = None,
    arms: list[str] | None = None,
    seeds: list[int] | None = None,
    mixed_precision: Precision = "bf16",
    timing: bool = True,
    smoke: bool = False,
) -> None:
    """Run the language study. Runs that the records already hold are skipped.

    Args:
        setting: nanogpt_cpu, nanogpt_gpu or books.
        text: The corpus, in any form that `tricore train --text` reads.
        validation_text: The text to report on. By default the last 10% of the corpus.
        output_dir: The folder for the records and the report.
        size: The setting at full size, or reduced for a CPU. By default full where there is a GPU.
        arms: Only these arms, as in `--arms [tricore,gpt2]`.
        seeds: The seeds. By default 42.
        mixed_precision: Choose no on a CPU without bf16 instructions.
        timing: Whether to time each arm's steps. Leave it for later while other work shares the machine.
        smoke: A quick check that everything runs, with a few tiny steps.
    """
    if setting not in SETTINGS:
        raise ValueError(f"There is no setting {setting!r}. The settings are {', '.join(SETTINGS)}.")
    size = size or ("cpu" if default_device().type == "cpu" else "full")
    known = SETTINGS[setting][size].arms
    if unknown := set(arms or ()) - set(known):
        raise ValueError(f"{setting} has no arm {unknown.pop()!r}. Its arms are {', '.join(known)}.")
    study = LanguageStudy(output_dir / "language.jsonl", setting, size, text, validation_text, mixed_precision, smoke)
    for arm in arms or known:
        for seed in seeds or [42]:
            study.run(arm, seed)
    if timing:
        study.time([arm for arm in arms or known if arm != "half"])  # whose steps are TriCore's
    print(f"Wrote {write_report(output_dir)}")


if __name__ == "__main__":
    run_command("python -m evaluation.language", main)
