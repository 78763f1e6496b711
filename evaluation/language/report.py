"""The language study's page."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from evaluation.comparison import Comparison
from evaluation.language.definition import PEERS, SETTINGS, STUDY
from evaluation.pages import write_page
from tricore_hf.plotting import panels, save, style


def read_comparisons(records: Path) -> list[Comparison]:
    return sorted(STUDY.comparisons(records), key=lambda x: list(SETTINGS).index(x.setup["setting"]))


def title(comparison: Comparison) -> str:
    name, size, precision = (comparison.setup[x] for x in ("setting", "size", "precision"))
    is_reduced = SETTINGS[name][size] != SETTINGS[name]["full"]
    return name + ", reduced for a CPU" * is_reduced + ", in fp32" * (precision == "no")


def _step_seconds(comparison: Comparison, arm: str) -> float:
    return (comparison.timing("tricore" if arm == "half" else arm) or {}).get("step_seconds", 0)


def _draw(axes: Sequence[Axes], comparison: Comparison) -> None:
    by_tokens, by_time, by_context = axes
    for arm in ("tricore", *PEERS):
        for run in comparison.runs(arm)[:1]:
            recipe, look = run["recipe"], style(arm)
            look["label"] = comparison.arms[arm].label
            steps, bits = zip(*((x["step"], x["validation"]["bits_per_byte"]) for x in run["history"]), strict=True)
            by_tokens.plot([step * recipe["batch_size"] * recipe["context"] / 1e6 for step in steps], bits, **look)
            if seconds := _step_seconds(comparison, arm):
                by_time.plot([step * seconds / 60 for step in steps], bits, **look)
            by_context.plot(*([x[key] for x in run["by_context"]] for key in ("context", "bits_per_byte")), **look)
    by_tokens.set(title=title(comparison), xlabel="Training tokens, millions", ylabel="Held-out bits per byte")
    by_time.set(xlabel="Minutes of training", xlim=(0, None), ylim=by_tokens.get_ylim())
    by_context.set_xscale("log", base=2)
    by_context.xaxis.set_major_formatter("{x:,.0f}")
    by_context.set_xlabel(f"Context in scoring (trained with {comparison.rows[0]['recipe']['context']})")


def _ranked(comparison: Comparison) -> list[str]:
    return sorted(comparison.finished, key=lambda arm: (arm not in ("tricore", *PEERS), comparison.mean(arm, "loss")))


def write(records: Path, page: Path) -> None:
    if not (found := read_comparisons(records)):
        return
    figure, every = panels(3, len(found), size=(4.3, 3.5))
    for axes, comparison in zip(every.reshape(-1, 3), found, strict=True):
        _draw(axes, comparison)
    save(figure, page.with_suffix(".png"))
    rows = [row for x in found for row in x.rows]
    write_page(page, rows, found=found, title=title, ranked=_ranked, step_seconds=_step_seconds)
