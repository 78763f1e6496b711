"""The page of accuracies on the tracks."""

from pathlib import Path

from evaluation.comparison import Comparison
from evaluation.pages import spread, table, write_page
from evaluation.study.definition import LABELS, STUDIED_TRACKS, STUDY
from tricore_hf.plotting import COLOURS, panels, save

_ARMS = ("default", "no_roles", "gpt2", "gpt2_long")
_BARS = {"default": ("tricore", 1.0), "no_roles": ("tricore", 0.45), "gpt2": ("gpt2", 1.0)}


def read_tracks(records: Path) -> dict[str, Comparison]:
    found = {x.setup["track"]: x for x in STUDY.comparisons(records)}
    return {track: found[track] for track in STUDIED_TRACKS if track in found}


def floor(track: Comparison) -> list[float]:
    """In percent, if the track has one. Its arms are tested on the same samples, so any one has it."""
    return [x for arm in track.finished if ":" not in arm for x in track.values(arm, "floor", 100)][:1]


def _draw(tracks: dict[str, Comparison], path: Path) -> None:
    figure, (axes,) = panels(1, size=(9, 4))
    for column, track in enumerate(tracks.values()):
        for slot, (arm, (model, alpha)) in enumerate(_BARS.items()):
            if values := track.values(arm, scale=100):
                place, mean = column + 0.27 * (slot - 1), 100 * track.mean(arm)
                axes.bar(place, mean, 0.27, color=COLOURS[model], alpha=alpha, label=LABELS[arm])
                axes.plot([place] * len(values), values, "k.", markersize=3)
        axes.hlines(floor(track), column - 0.45, column + 0.45, COLOURS["floor"], label="Floor")
    axes.set_xticks(range(len(tracks)), tracks)
    axes.set(ylabel="Test accuracy, % (dots are seeds)", ylim=(0, 103))
    save(figure, path)


def write(records: Path, page: Path) -> None:
    if not (tracks := read_tracks(records)):
        return
    synthetic = {name: x for name, x in tracks.items() if floor(x)}
    _draw(synthetic, page.with_suffix(".png"))
    accuracy = [
        [f"`{name}`", *(spread(x.values(arm, scale=100)) for arm in _ARMS), spread(floor(x)), x.sweep("gpt2")[1] or "–"]
        for name, x in tracks.items()
    ]
    tests = ("accuracy", "stretched_accuracy", "reference_samples_accuracy")
    worst = [
        [f"`{name}`", *(spread(sorted(x.values("default", test, 100))[:1]) for test in tests)]
        for name, x in synthetic.items()
    ]
    rows = [row for x in tracks.values() for arm in _ARMS for row in x.runs(arm)]
    write_page(
        page,
        rows,
        seeds=", ".join(dict.fromkeys(str(row["recipe"]["seed"]) for row in rows)),
        accuracy=table(["Track", *(LABELS[arm] for arm in _ARMS), "Floor", "GPT-2's learning rate"], accuracy),
        worst=table(["Track", "Test set", "With 4× the distractors", "On the reference's own samples"], worst),
    )
