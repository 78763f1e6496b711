"""Held-out loss against tokens, wall-clock time and context."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evaluation.language.results import Comparison
from evaluation.language.settings import LABELS

_STYLES: dict[str, dict[str, Any]] = {
    "tricore": {"color": "#0072B2", "linewidth": 2.4},
    "gpt2": {"color": "#777777"},
    "mamba2": {"color": "#E69F00"},
    "gated_deltanet": {"color": "#009E73"},
    "hops": {"color": "#56B4E9", "linestyle": "--"},
    "reference_block": {"color": "#D55E00", "linestyle": "--"},
    "half": {"color": "#CC79A7", "linestyle": ":"},
}


def _draw_comparison(panels: Sequence[Axes], comparison: Comparison) -> None:
    by_tokens, by_time, by_context = panels
    for arm in (arm for arm in comparison.arms if arm in _STYLES):
        run = comparison.runs(arm)[0]
        style: dict[str, Any] = {**_STYLES[arm], "label": LABELS[arm], "marker": ".", "markersize": 6}
        recipe, steps = run["recipe"], [x["step"] for x in run["history"]]
        bits = [x["validation"]["bits_per_byte"] for x in run["history"]]
        by_tokens.plot([step * recipe["batch_size"] * recipe["context"] / 1e6 for step in steps], bits, **style)
        if seconds := comparison.step_seconds(arm):
            by_time.plot([step * seconds / 60 for step in steps], bits, **style)
        if arm != "half":
            contexts, scores = zip(*((x["context"], x["bits_per_byte"]) for x in run["by_context"]), strict=True)
            by_context.plot(contexts, scores, **style)
    by_tokens.set(xlabel="Training tokens, millions", ylabel="Held-out bits a byte")
    by_tokens.set_title(f"{comparison.title}: {comparison.first['recipe']['text']}", loc="left", parse_math=False)
    by_time.set(xlabel="Minutes of training", xlim=(0, None), ylim=by_tokens.get_ylim())
    by_context.set_xscale("log", base=2)
    by_context.xaxis.set_major_formatter("{x:,.0f}")
    by_context.set_xlabel(f"Context in scoring (trained at {comparison.first['recipe']['context']})")
    for panel in panels:
        panel.grid(alpha=0.25)


def draw_language(comparisons: Sequence[Comparison], path: Path) -> None:
    figure = Figure(figsize=(13, 0.5 + 3.5 * len(comparisons)), layout="constrained")
    rows = figure.subplots(len(comparisons), 3, squeeze=False)
    for panels, comparison in zip(rows, comparisons, strict=True):
        _draw_comparison(list(panels), comparison)
    lines = {line.get_label(): line for panel in rows[:, 0] for line in panel.get_lines()}
    figure.legend(lines.values(), map(str, lines), loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=110)
