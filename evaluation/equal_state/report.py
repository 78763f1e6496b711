"""The page of the models with equal states."""

from pathlib import Path

from evaluation.comparison import Comparison
from evaluation.equal_state.definition import SHAPES, STUDY, peer_state_bytes
from evaluation.hard_tasks.report import SHAPE_NAMES, mqar_scores, read_experiments
from evaluation.pages import spread, table, write_page

_HEADER = ["Model", "Layers × width", "Parameters", "State, bytes", "Convolutions, bytes", "Steps", "Learning rate"]


def read_tasks(records: Path) -> dict[str, Comparison]:
    """A task's full-size runs take the place of its reduced ones."""
    return {x.setup["track"]: x for x in sorted(STUDY.comparisons(records), key=lambda x: "reduced" not in x.setup)}


def _row(track: str, label: str, comparison: Comparison, arm: str) -> list[object]:
    run, model = comparison.runs(arm)[0], comparison.arms[arm].recipe.model
    states = (run["state_bytes"], 0) if model.architecture == "tricore" else peer_state_bytes(model)
    counts = (f"{x:,}" for x in (run["parameters"], *states, run["recipe"]["steps"]))
    accuracy, floor = (comparison.values(arm, x, 100) for x in ("accuracy", "floor"))
    scores = mqar_scores(comparison, arm) if track == "mqar" else [f"**{spread(accuracy)}**", spread(floor[:1])]
    shape = f"{model.num_hidden_layers} × {model.hidden_size}"
    return [label, shape, *counts, run["recipe"]["learning_rate"], len(accuracy), *scores]


def _need_roles(found: dict[str, Comparison]) -> bool:
    """Whether on the tracks with roles, every model without them is within two points of the floor, or below it."""
    others = [(x, arm) for x in found.values() if x.runs("tricore:no_roles") for arm in x.finished if arm != "tricore"]
    return bool(others) and all(x.mean(arm) < x.mean(arm, "floor") + 0.02 for x, arm in others)


def write(records: Path, page: Path) -> None:
    if not (found := read_tasks(records)):
        return
    tables, others = dict.fromkeys(SHAPES, "Not measured."), read_experiments(records)
    for track, x in found.items():
        rows = [_row(track, x.arms[arm].label, x, arm) for arm in x.finished]
        if other := others.get(name := "mqar_64" if track == "mqar" else f"no_roles_{track}"):
            rows.append(_row(track, f"TriCore, [`{name}`](hard_tasks.md)", other, "tricore"))
        scores = ["Mean", *SHAPE_NAMES] if track == "mqar" else ["Accuracy, %", "Floor"]
        tables[track] = table([*_HEADER, "Seeds", *scores], rows)
    is_reduced = "mqar" in found and "reduced" in found["mqar"].setup
    write_page(
        page,
        [row for x in found.values() for row in x.rows],
        is_reduced=is_reduced,
        need_roles=_need_roles(found),
        **tables,
    )
