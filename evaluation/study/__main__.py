"""Trains arms × seeds on the tracks, measures the decode profile, and draws the results."""

import shutil
from pathlib import Path

from evaluation.records import RESULTS, ROOT, write_rows
from evaluation.report import write_report
from evaluation.study import decode_profile
from evaluation.study.arms import LABELS, SEEDS, STUDIED_TRACKS
from evaluation.study.probes import RECALL_LENGTHS
from evaluation.study.runner import Study
from evaluation.timing import default_device
from tricore_hf.commands.parser import run_command


def main(
    output_dir: Path | None = None,
    tracks: list[str] | None = None,
    arms: list[str] | None = None,
    seeds: list[int] | None = None,
    longest_recall: int = RECALL_LENGTHS[-1],
    decode: bool = True,
    smoke: bool = False,
    redraw: bool = False,
) -> None:
    """Run the study. Runs that the records already hold are skipped.

    Args:
        output_dir: The folder for the records and the report. By default the committed ones.
        tracks: Only these tracks, as in `--tracks [mutation,infix]`.
        arms: Only these arms, as in `--arms [default]`.
        seeds: Only these seeds.
        longest_recall: The longest program in the test of how long recall lasts.
        decode: Whether to measure the decode profile, if the records lack it for this kind of device.
        smoke: A quick check that everything runs: three steps, two seeds and the mutation track, into runs/smoke.
        redraw: Train nothing, and only draw the report from the records.
    """
    if smoke:
        if output_dir is None:
            output_dir = ROOT / "runs" / "smoke"
            if not redraw:
                shutil.rmtree(output_dir, ignore_errors=True)
        tracks, seeds, longest_recall = tracks or ["mutation"], seeds or list(SEEDS[:2]), min(longest_recall, 520)
    if unknown := set(tracks or ()) - set(STUDIED_TRACKS):
        raise ValueError(f"The study has no track {unknown.pop()!r}. Its tracks are {', '.join(STUDIED_TRACKS)}.")
    if unknown := set(arms or ()) - set(LABELS):
        raise ValueError(f"There is no arm {unknown.pop()!r}. The arms are {', '.join(LABELS)}.")
    records = output_dir or RESULTS
    if not redraw:
        study = Study(records / "tracks.jsonl", seeds or SEEDS, longest_recall, smoke)
        for track in tracks or STUDIED_TRACKS:
            study.run_track(track, arms)
        device = default_device()
        profile = records / f"decode-{device.type}.jsonl"
        if decode and not profile.exists():
            contexts = decode_profile.CONTEXTS[:2] if smoke else decode_profile.CONTEXTS
            write_rows(profile, decode_profile.measure(device, contexts, budget=0.01 if smoke else 0.5))

    print(f"Wrote {write_report(records)}")


if __name__ == "__main__":
    run_command("python -m evaluation.study", main)
