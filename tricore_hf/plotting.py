"""One style for every figure, in which a model always has the same colour."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "tricore": "#0072B2",
    "gpt2": "#777777",
    "mamba2": "#E69F00",
    "gated_deltanet": "#009E73",
    "reference": "#CC79A7",
    "floor": "#D55E00",
}
_OTHER_COLOUR = "#000000"
_MARKERS = "os^DvPX"
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def style(model: str, variant: int = 0) -> dict[str, Any]:
    """Arguments for `Axes.plot`. The variants of one model share its colour, and differ in dashes and markers."""
    return {
        "color": COLOURS.get(model, _OTHER_COLOUR),
        "linestyle": _DASHES[variant % len(_DASHES)],
        "marker": _MARKERS[variant % len(_MARKERS)],
        "markersize": 4,
    }


def styles(models: Iterable[str]) -> list[dict[str, Any]]:
    """A style for each line of a plot, given the lines' architectures. No two are alike."""
    seen, found = Counter[str](), []
    for model in models:
        colour = style(model)["color"]
        found.append(style(model, seen[colour]))
        seen[colour] += 1
    return found


def panels(columns: int, rows: int = 1, size: tuple[float, float] = (4.6, 3.8), **options: Any) -> tuple[Figure, Any]:
    """A figure and its axes, row by row in one array. `size` is that of one panel, in inches."""
    figure = Figure((columns * size[0], rows * size[1]), layout="constrained")
    every = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for axes in every:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every


def save(figure: Figure, path: str | Path) -> None:
    """Write the figure, above one legend that has each label once."""
    handles = {label: x for axes in figure.axes for x, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if handles:
        columns = max(1, int(figure.get_figwidth() * 12 / (6 + max(map(len, handles)))))
        legend = figure.legend(handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a label may be a folder's name, with dollar signs
    figure.savefig(path, dpi=110)
