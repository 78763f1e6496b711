"""The page on BABILong and plain bAbI."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from scipy.stats import binomtest

from evaluation.babilong.definition import LENGTHS, MINUTES, PLAIN_TASKS, PUBLISHED, READER, STUDY, TASKS, TUNED
from evaluation.babilong.scoring import BOOKS, OTHER, OTHER_LENGTH, identity, scores_path
from evaluation.pages import render, table, write_page
from evaluation.records import Row, read_rows
from tricore_hf.plotting import panels, save, style, styles

_OURS = {TUNED: "TriCore, 0.7M, a model for each task", READER: "tricore-reader, 0.7M, one model for all five"}
_COLUMNS = [*LENGTHS, f"{OTHER_LENGTH}, other text"]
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
        return list(map(with_interval, cells))

    def mean(self, runs: dict[str, Row]) -> Curve:
        """At each length that all five tasks have been scored at."""
        found = {x: [y for task, run in runs.items() if (y := self.cell(run, task, x))] for x in LENGTHS}
        whole = {x: cells for x, cells in found.items() if len(cells) == len(TASKS)}
        return {x: round(100 * fmean(y["correct"] / y["samples"] for y in cells), 1) for x, cells in whole.items()}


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
    """Without the columns that no row has a score in."""
    kept = [place for place in range(len(header)) if any(row[place] != "–" for row in rows)]
    return table([header[x] for x in kept], [[row[x] for x in kept] for row in rows]) if rows else "Not measured."


def _sizes(run: Row) -> list[str]:
    return [f"{run[name]:,}" for name in ("parameters", "steps")]


class Findings:
    """The study's finished runs, and the tables of their scores."""

    def __init__(self, records: Path) -> None:
        self.comparisons, self.scores = STUDY.comparisons(records), Scores(records)
        self._long = {x.setup["task"]: x for x in self.comparisons if x.setup["background"]}
        self.reader = next(iter(self._long[READER].runs("tricore")), None) if READER in self._long else None
        self._tuned = {task: runs[0] for task, x in self._long.items() if (runs := x.runs(TUNED))}

    @property
    def rows(self) -> list[Row]:
        return [row for x in self.comparisons for row in x.rows]

    def _readers(self) -> dict[str, Row]:
        return dict.fromkeys(TASKS, self.reader) if self.reader else {}

    def curves(self) -> dict[str, Curve]:
        ours = {_OURS[TUNED]: self.scores.mean(self._tuned), _OURS[READER]: self.scores.mean(self._readers())}
        return {label: curve for label, curve in ours.items() if curve} | PUBLISHED

    def means(self) -> str:
        rows = [[name, *(f"{x[y]:g}" if y in x else "–" for y in LENGTHS)] for name, x in self.curves().items()]
        return _table(["Model", *LENGTHS], rows)

    def by_task(self, arm: str, title: str = "Task") -> str:
        runs = self._readers() if arm == READER else self._tuned
        return _table([title, *_COLUMNS], [[x, *self.scores.line(runs[x], x)] for x in TASKS if x in runs])

    def from_scratch(self) -> str:
        rows = [
            [task, x.arms[arm].label, run["recipe"]["seed"], *_sizes(run), *self.scores.line(run, task)]
            for task in TASKS
            if (x := self._long.get(task))
            for arm, runs in x.finished.items()
            for run in runs
            if arm != TUNED
        ]
        return _table(["Task", "Model", "Seed", "Parameters", "Steps", *_COLUMNS], rows)

    def plain(self) -> str:
        runs = {x.setup["task"]: x.rows[0] for x in self.comparisons if not x.setup["background"]}
        cells = {x: with_interval(self.scores.cell(runs[x], x, "0K")) for x in PLAIN_TASKS if x in runs}
        return _table(["Task", "Steps", "Correct"], [[x, f"{runs[x]['steps']:,}", cell] for x, cell in cells.items()])


def reader_card(records: Path) -> str:
    found = Findings(records)
    return render("reader_card.md", found=found, run=found.reader)


def write(records: Path, page: Path) -> None:
    if (found := Findings(records)).comparisons:
        _draw(found.curves(), page.with_suffix(".png"))
        write_page(page, found.rows, found=found, minutes=MINUTES)
