"""Trains arms × seeds on the tracks, measures the decode profile, and draws the results."""

from functools import partial
from pathlib import Path
from typing import Any

from evaluation import report
from evaluation.command import check_names, run_command
from evaluation.comparison import Study
from evaluation.records import RESULTS, ROOT, write_rows
from evaluation.runner import Runner
from evaluation.study import decode_profile
from evaluation.study.definition import STUDIED_TRACKS, STUDY
from evaluation.study.probes import RECALL_LENGTHS
from evaluation.timing import default_device


def main(
    output_dir: Path | None = None,
    tracks: list[str] | None = None,
    longest_recall: int = RECALL_LENGTHS[-1],
    decode: bool = True,
    redraw: bool = False,
    **options: Any,
) -> None:
    """Run the study. Runs that the records already hold are skipped.

    Args:
        output_dir: The folder for the records and the pages. By default the committed ones, or runs/smoke with --smoke.
        tracks: Only these tracks, as in `--tracks [mutation,infix]`.
        longest_recall: The longest program in the test of how long recall lasts.
        decode: Whether to measure the decode profile, if the records lack it for this kind of device.
        redraw: Train nothing, and only draw the pages from the records.
    """
    check_names("track", tracks, STUDIED_TRACKS)
    if smoke := options.get("smoke"):
        tracks, longest_recall = tracks or ["mutation"], min(longest_recall, 520)
        if output_dir is None:  # a check that skipped its runs would check nothing
            output_dir, options = ROOT / "runs" / "smoke", options | {"redo": True}
    records, device = output_dir or RESULTS, default_device()
    if not redraw:
        study = Study(STUDY.name, partial(STUDY.arms, longest_recall=longest_recall))
        Runner(study, [{"track": x} for x in tracks or STUDIED_TRACKS], records, **options).train()
        profile = records / f"decode-{device.type}{'-smoke' if smoke else ''}.jsonl"
        if decode and (options.get("redo") or not profile.exists()):
            contexts = decode_profile.CONTEXTS[: 2 if smoke else None]
            write_rows(profile, decode_profile.measure(device, contexts, budget=0.01 if smoke else 0.5))
    report.main(records)


if __name__ == "__main__":
    run_command("study", main)
