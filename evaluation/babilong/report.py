"""The page on BABILong and plain bAbI."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from scipy.stats import binomtest

from evaluation.babilong.definition import LENGTHS, MINUTES, PLAIN_TASKS, PUBLISHED, READER, STUDY, TASKS
from evaluation.babilong.scoring import BOOKS, OTHER, OTHER_LENGTH, identity, scores_path
from evaluation.comparison import Comparison
from evaluation.pages import table, write_page
from evaluation.records import Row, read_rows
from tricore_hf.plotting import panels, save, style, styles

_OURS = {"tricore": "TriCore, a model for each task", READER: "TriCore, one model for all five"}
Curve = dict[str, float]


def with_interval(cell: Row | None) -> str:
    """The count, and Wilson's 95% interval in percent."""
    if cell is None:
        return "–"
    low, high = binomtest(cell["correct"], cell["samples"]).proportion_ci(method="wilson")
    return f"{cell['correct']}/{cell['samples']} ({100 * low:.0f}–{100 * high:.0f})"


class Scores:
    """The finished cells: those on the test files if there are any, and otherwise those on the validation stories."""

    def __init__(self, records: Path) -> None:
        done = [x for x in read_rows(scores_path(records)) if x["is_done"]]
        self.split = "test" if any(x["split"] == "test" for x in done) else "validation"
        self._cells = {identity(x): x for x in done}

    def cell(self, run: Row, task: str, length: str, kind: str = BOOKS) -> Row | None:
        return self._cells.get((run["weights_digest"], self.split, task, length, kind))

    def line(self, run: Row, task: str) -> list[str]:
        cells = [*(self.cell(run, task, x) for x in LENGTHS), self.cell(run, task, OTHER_LENGTH, OTHER)]
        return [f"{run['parameters']:,}", *map(with_interval, cells)]

    def mean(self, runs: dict[str, Row]) -> Curve:
        """At each length that all five tasks have been scored at."""
        found = {x: [y for task, run in runs.items() if (y := self.cell(run, task, x))] for x in LENGTHS}
        whole = {x: cells for x, cells in found.items() if len(cells) == len(TASKS)}
        return {x: 100 * fmean(y["correct"] / y["samples"] for y in cells) for x, cells in whole.items()}


def _draw(curves: dict[str, Curve], path: Path) -> None:
    figure, (axes,) = panels(1, size=(7, 4.6))
    others = iter(styles("other" for _ in PUBLISHED))
    for place, (label, curve) in enumerate(curves.items()):
        look = next(others) | {"alpha": 0.5} if label in PUBLISHED else style("tricore", place)
        axes.plot([list(LENGTHS).index(x) for x in curve], list(curve.values()), label=label, **look)
    axes.set_xticks(range(len(LENGTHS)), list(LENGTHS))
    axes.set(xlabel="Tokens before the question", ylabel="Mean accuracy over qa1 to qa5, %", ylim=(0, 101))
    save(figure, path)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return table(header, rows) if rows else "Not measured."


def write(records: Path, page: Path) -> None:
    if not (comparisons := STUDY.comparisons(records)):
        return
    scores = Scores(records)
    long: dict[str, Comparison] = {x.setup["task"]: x for x in comparisons if x.setup["background"]}
    plain = {x.setup["task"]: x.rows[0] for x in comparisons if not x.setup["background"]}
    first = {name: runs[0] for name, x in long.items() if (runs := x.runs("tricore"))}
    curves = {
        _OURS["tricore"]: scores.mean({task: first[task] for task in TASKS if task in first}),
        _OURS[READER]: scores.mean(dict.fromkeys(TASKS, first[READER]) if READER in first else {}),
    }
    curves = {label: curve for label, curve in curves.items() if curve} | PUBLISHED
    _draw(curves, page.with_suffix(".png"))

    by_task = [
        [task, x.arms[arm].label, run["recipe"]["seed"], *scores.line(run, task)]
        for task in TASKS
        if (x := long.get(task))
        for arm, runs in x.finished.items()
        for run in runs
    ]
    columns = ["Parameters", *LENGTHS, f"{OTHER_LENGTH}, other text"]
    means = [[label, *(f"{curve[x]:.0f}" if x in curve else "–" for x in LENGTHS)] for label, curve in curves.items()]
    reader = [[task, *scores.line(first[READER], task)] for task in TASKS if READER in first]
    babi = [[task, with_interval(scores.cell(plain[task], task, "0K"))] for task in PLAIN_TASKS if task in plain]
    write_page(
        page,
        [row for x in comparisons for row in x.rows],
        split=scores.split,
        minutes=MINUTES,
        means=table(["Model", *LENGTHS], means),
        by_task=_table(["Task", "Model", "Seed", *columns], by_task),
        reader=_table(["Task", *columns], reader),
        plain=_table(["Task", "Correct"], babi),
    )
