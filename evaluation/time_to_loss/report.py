"""The page of the time that each model takes to reach the target."""

from itertools import pairwise
from pathlib import Path

from evaluation.comparison import Comparison
from evaluation.pages import write_page
from evaluation.records import Row
from evaluation.time_to_loss.definition import LENGTHS, MODELS, STUDY, SWEPT, TARGET
from tricore_hf.plotting import panels, save, style
from tricore_hf.train.card import ARCHITECTURE_NAMES


def curve(comparison: Comparison, model: str) -> dict[int, float]:
    """Bits per byte at the end of each whole schedule."""
    return {n: comparison.mean(f"{model}:{n}", "bits_per_byte") for n in LENGTHS if comparison.runs(f"{model}:{n}")}


def steps_needed(bits: dict[int, float]) -> float | None:
    """Interpolated in log steps between the two lengths that enclose the target, and never extrapolated."""
    for short, long in pairwise(bits):
        if bits[short] > TARGET >= bits[long]:
            return short * (long / short) ** ((bits[short] - TARGET) / (bits[short] - bits[long]))
    return None


def _timings(comparison: Comparison) -> dict[str, Row]:
    return {model: row for model in MODELS if (row := comparison.timing(f"{model}:{SWEPT}"))}


def seconds_needed(comparison: Comparison) -> dict[str, float]:
    steps = {model: steps_needed(curve(comparison, model)) for model in MODELS}
    return {model: n * row["step_seconds"] for model, row in _timings(comparison).items() if (n := steps[model])}


def write(records: Path, page: Path) -> None:
    if not (found := STUDY.comparisons(records)):
        return
    figure, every = panels(2, len(found))
    for x, (by_steps, by_time) in zip(found, every.reshape(-1, 2), strict=True):
        for model in MODELS:
            bits = curve(x, model)
            by_steps.plot(list(bits), list(bits.values()), label=ARCHITECTURE_NAMES[model], **style(model))
            if timing := _timings(x).get(model):
                by_time.plot([n * timing["step_seconds"] for n in bits], list(bits.values()), **style(model))
        for axes, label in ((by_steps, "Steps of the schedule"), (by_time, "Seconds of training")):
            axes.axhline(TARGET, color="black", linewidth=1)
            axes.set(xlabel=label, ylabel="Held-out bits per byte", xlim=(0, None))
    save(figure, page.with_suffix(".png"))
    measures = {"curve": curve, "steps_needed": steps_needed, "timings": _timings, "seconds_needed": seconds_needed}
    write_page(page, found[0].rows, target=f"{TARGET:.2f}", found=found, models=MODELS, swept=SWEPT, **measures)
