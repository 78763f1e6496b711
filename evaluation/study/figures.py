"""The six-panel overview."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evaluation.markdown import duration, size
from evaluation.study import published
from evaluation.study.arms import ABLATIONS, LABELS
from evaluation.study.results import Results

COLOURS = {"default": "#0072B2", "reference": "#E69F00", "no_roles": "#56B4E9", "gpt2": "#777777"}
DECODERS = {
    "stream": ("TriCoreStream, compiled", "#0072B2"),
    "tricore": ("TriCore, eager", "#56B4E9"),
    "gpt2": ("GPT-2, cached, eager", "#777777"),
}
_LEGEND_BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.14), "ncols": 2, "frameon": False}


def _bar_with_seeds(axes: Axes, place: float, values: list[float], height: float, colour: str, label: str) -> None:
    if values:
        axes.barh(place, np.mean(values), height, color=colour, label=label)
        axes.plot(values, [place] * len(values), "k.", markersize=2.5)


def _legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    distinct = dict(zip(labels, handles, strict=True))
    if distinct:
        axes.legend(distinct.values(), distinct.keys(), fontsize=9, columnspacing=1, **_LEGEND_BELOW)


def _tracks(axes: Axes, results: Results) -> None:
    for row, track in enumerate(results.synthetic_tracks):
        for slot, (arm, colour) in enumerate(COLOURS.items()):
            _bar_with_seeds(axes, row + 0.2 * (slot - 1.5), results.percents(track, arm), 0.2, colour, LABELS[arm])
        axes.vlines(results.floor(track) or 0, row - 0.47, row + 0.47, "#D62728", label="Floor")
    axes.set_yticks(range(len(results.synthetic_tracks)), results.synthetic_tracks)
    axes.invert_yaxis()
    axes.set(title="a. Accuracy on the synthetic tracks", xlabel="Test accuracy, % (dots are seeds)", xlim=(0, 103))


def _ablations(axes: Axes, results: Results) -> None:
    pairs = [(x, arm) for x in results.tracks for arm in ABLATIONS if results.runs(x, arm)]
    for row, (track, arm) in enumerate(pairs):
        _bar_with_seeds(axes, row, results.percents(track, arm), 0.7, COLOURS["reference"], "Measured here")
        axes.plot(published.ACCURACY[track][arm], row, "D", color="#7B3294", fillstyle="none", label="Published")
    axes.set_yticks(range(len(pairs)), [f"{track}: {LABELS[arm]}" for track, arm in pairs], fontsize=9)
    axes.invert_yaxis()
    axes.set(title="b. Ablations of the reference's settings", xlabel="Test accuracy, %", xlim=(0, 103))


def _recall(axes: Axes, results: Results, probe: str, along: str) -> None:
    for arm in ("default", "reference"):
        points, percents = results.recall(arm, probe)
        if not points:
            continue
        places = [x[along] for x in points]
        axes.plot(places, percents.mean(0), "o-", color=COLOURS[arm], markersize=4, label=LABELS[arm])
        axes.fill_between(places, percents.min(0), percents.max(0), color=COLOURS[arm], alpha=0.2, linewidth=0)
    axes.set(ylabel="Accuracy, % (bands span the seeds)", ylim=(0, 103))


def _decode(axes: Axes, rows: list[dict[str, Any]], column: str, models: list[str]) -> None:
    for model in models:
        label, colour = DECODERS[model]
        own = [row for row in rows if row["model"] == model]
        axes.plot([x["context"] for x in own], [x[column] for x in own], "o-", color=colour, markersize=4, label=label)
    axes.set(xscale="log", yscale="log", xlabel="Context, tokens")


def draw_overview(results: Results, path: Path) -> None:
    figure = Figure((15, 9), layout="constrained")
    top, bottom = (row.subplots(1, 3) for row in figure.subfigures(2, 1, squeeze=False)[:, 0])
    tracks, ablations, lasting = top
    crowded, state, latency = bottom
    _tracks(tracks, results)
    _ablations(ablations, results)
    _recall(lasting, results, "recall_by_length", "tokens")
    lasting.set(
        title="c. How long recall lasts (mutation)", xlabel="Program length, tokens (trained at 120)", xscale="log"
    )
    _recall(crowded, results, "recall_by_facts", "facts")
    facts, accuracy, floor = ([x[key] for x in results.capacity()] for key in ("facts", "accuracy", "floor"))
    crowded.plot(facts, 100 * np.array(accuracy), "s-", color="#009E73", markersize=4, label=LABELS["capacity"])
    crowded.plot(facts, 100 * np.array(floor), color="#D62728", linewidth=1, label="Floor")
    crowded.set(title="d. Where recall ends (mutation)", xlabel="Live facts (circles were trained with only 8)")
    if rows := next(iter(results.decode.values()), None):
        _decode(state, rows, "bytes", ["tricore", "gpt2"])
        state.set_title("e. Decoding state, batch 1")
        state.set_yscale("log", base=2)
        state.yaxis.set_major_formatter(lambda value, _: size(value))
        _decode(latency, rows, "median", list(DECODERS))
        latency.set_title(f"f. Time per token ({rows[0]['hardware']})")
        latency.yaxis.set_major_formatter(lambda value, _: duration(value))
    for axes in (*top, *bottom):
        axes.spines[["top", "right"]].set_visible(False)
        _legend(axes)
    for axes in (lasting, state, latency):
        axes.xaxis.set_major_formatter("{x:,.0f}")
    figure.savefig(path, dpi=100, bbox_inches="tight", pad_inches=0.15)
