"""The page on MQAR, the tracks without roles and sixteen hops."""

from pathlib import Path

from evaluation.comparison import Comparison
from evaluation.hard_tasks.definition import MQAR, STUDY, WITHOUT_ROLES
from evaluation.pages import spread, table, write_page
from tricore_hf.data.tasks.mqar import SCORED_SHAPES

SHAPE_NAMES = [f"{pairs} in {tokens:,}" for tokens, pairs in SCORED_SHAPES]


def read_experiments(records: Path) -> dict[str, Comparison]:
    return {x.setup["name"]: x for x in STUDY.comparisons(records)}


def mqar_scores(comparison: Comparison, arm: str) -> list[str]:
    """The mean over the shapes, and then each shape."""
    shapes = [f"{comparison.mean(arm, f'pairs_{pairs}_accuracy'):.3f}" for _, pairs in SCORED_SHAPES]
    return [f"**{spread(comparison.values(arm, 'mean_accuracy'), 3)}**", *shapes]


def write(records: Path, page: Path) -> None:
    if not (found := read_experiments(records)):
        return

    def scores(name: str, x: Comparison) -> list[str]:
        if name in MQAR:
            return mqar_scores(x, "tricore")
        accuracy, stretched, floor = (x.values("tricore", y, 100) for y in ("accuracy", "stretched_accuracy", "floor"))
        return [spread(accuracy), f"{min(accuracy):.2f}", spread(stretched), spread(floor[:1])]

    def listed(names: list[str], columns: list[str]) -> str:
        rows = [
            [f"`{name}`", *(f"{x.rows[0][y]:,}" for y in ("parameters", "state_bytes")), len(x.rows), *scores(name, x)]
            for name in names
            if (x := found.get(name))
        ]
        return table(["Experiment", "Parameters", "State, bytes", "Seeds", *columns], rows) if rows else "Not measured."

    columns = ["Accuracy, %", "Worst seed", "With 4× the distractors", "Floor"]
    tables = {"no_roles": listed(WITHOUT_ROLES, columns), "sixteen_hop": listed(["sixteen_hop"], columns)}
    tables["mqar"] = listed(MQAR, ["Mean", *SHAPE_NAMES])
    write_page(page, [row for x in found.values() for row in x.rows], **tables)
