"""The page on how long, and how much, the mutation track's model remembers."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from evaluation.comparison import Comparison
from evaluation.pages import spread, table, write_page
from evaluation.study.definition import LABELS
from evaluation.study.tracks_report import read_tracks
from tricore_hf.plotting import panels, save, style

_MODELS = {"default": "tricore", "reference": "reference"}


def curve(track: Comparison, arm: str, probe: str, along: str, metric: str = "accuracy") -> dict[int, list[float]]:
    """Every seed's percentage at each point of a probe."""
    found: dict[int, list[float]] = {}
    for point in (point for row in track.runs(arm) for point in row[probe]):
        found.setdefault(point[along], []).append(100 * point[metric])
    return found


def _draw_and_list(axes: Axes, track: Comparison, probe: str, along: str) -> str:
    ours, theirs = (curve(track, arm, probe, along) for arm in _MODELS)
    for (arm, model), points in zip(_MODELS.items(), (ours, theirs), strict=True):
        mean, low, high = ([summary(x) for x in points.values()] for summary in (np.mean, np.min, np.max))
        axes.plot(list(points), mean, label=LABELS[arm], **style(model))
        axes.fill_between(list(points), low, high, color=style(model)["color"], alpha=0.2, linewidth=0)
    axes.set(ylabel="Accuracy, % (bands span the seeds)", ylim=(0, 103))
    rows = [[f"{x:,}", spread(seeds), f"{min(seeds):.2f}", spread(theirs.get(x, []))] for x, seeds in ours.items()]
    return table([along.capitalize(), "TriCore", "Its worst seed", LABELS["reference"]], rows)


def write(records: Path, page: Path) -> None:
    if not ((track := read_tracks(records).get("mutation")) and track.runs("default")):
        return
    figure, (lasting, crowded) = panels(2)
    by_length = _draw_and_list(lasting, track, "recall_by_length", "tokens")
    by_facts = _draw_and_list(crowded, track, "recall_by_facts", "facts")
    sizes = {int(arm.partition(":")[2]): arm for arm in track.finished if arm.startswith("capacity:")}
    accuracy, floor = ([100 * track.mean(arm, x) for arm in sizes.values()] for x in ("accuracy", "floor"))
    crowded.plot(list(sizes), accuracy, label="TriCore, trained at each size", **style("tricore", 1))
    crowded.plot(list(sizes), floor, label="Floor", color=style("floor")["color"])
    lasting.set(xlabel="Tokens (trained with 120)", xscale="log")
    crowded.set(xlabel="Facts (circles were trained with 8)")
    save(figure, page.with_suffix(".png"))
    capacity = [[x, f"{y:.2f}", f"{z:.2f}"] for x, y, z in zip(sizes, accuracy, floor, strict=True)]
    write_page(
        page,
        [row for arm in (*_MODELS, *sizes.values()) for row in track.runs(arm)],
        state=f"{track.runs('default')[0]['state_bytes']:,}",
        by_length=by_length,
        by_facts=by_facts,
        capacity=table(["Facts", "TriCore", "Floor"], capacity),
    )
