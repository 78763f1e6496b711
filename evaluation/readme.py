"""The README's table of results: each figure with its conditions, beside the baselines that were run."""

from collections.abc import Iterable
from pathlib import Path

from evaluation.benchmark import report as benchmark
from evaluation.comparison import Comparison
from evaluation.equal_state.report import read_tasks
from evaluation.hard_tasks.report import WITHOUT_ROLES, read_experiments
from evaluation.language.report import PEERS, read_comparisons
from evaluation.pages import render
from evaluation.records import RESULTS, ROOT
from evaluation.study.recall_report import curve
from evaluation.study.tracks_report import floor, read_tracks
from evaluation.time_to_loss.report import STUDY, seconds_needed
from tricore_hf.train.card import ARCHITECTURE_NAMES

START, END = "<!-- results: start -->", "<!-- results: end -->"


def _ranked(comparison: Comparison, arms: Iterable[str], metric: str, form: str) -> str:
    scores = {
        comparison.arms[x].label: comparison.mean(x, metric) for x in arms if x != "tricore" and comparison.runs(x)
    }
    ranked = sorted(scores, key=scores.__getitem__, reverse=metric.endswith("accuracy"))
    return "; ".join(f"{label} {form % scores[label]}" for label in ranked)


def results_table(records: Path = RESULTS) -> str:
    tracks, experiments = {name: x for name, x in read_tracks(records).items() if floor(x)}, read_experiments(records)
    no_roles = {name.removeprefix("no_roles_"): experiments[name] for name in WITHOUT_ROLES}
    lasting = {x: curve(tracks["mutation"], x, "recall_by_length", "tokens") for x in ("default", "reference")}
    return render(
        "readme_table.md",
        **{"names": ARCHITECTURE_NAMES, "peers": PEERS, "ranked": _ranked},
        worst=lambda found, arm: min(value for x in found.values() for value in x.values(arm, scale=100)),
        books=[x for x in read_comparisons(records) if x.setup["setting"] == "books" and x.runs("tricore")],
        times=[seconds_needed(x) for x in STUDY.comparisons(records)],
        mqar=read_tasks(records).get("mqar"),
        tracks=tracks,
        gpt2=[100 * max(x.mean("gpt2"), x.mean("gpt2_long")) for x in tracks.values()],
        no_roles=no_roles,
        floors=[floor(x)[0] for x in no_roles.values()],
        larger_state=max(x.rows[0]["state_bytes"] / tracks[y].rows[0]["state_bytes"] for y, x in no_roles.items()),
        longest_recall={arm: max(points.items()) for arm, points in lasting.items()},
        races=[race for kind, rows in benchmark.read_devices(records).items() for race in benchmark.races(kind, rows)],
    )


def update_readme(path: Path = ROOT / "README.md", records: Path = RESULTS) -> None:
    """Rewrite what stands between the two markers."""
    before, _, rest = path.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{path} needs the lines {START} and {END}, around its table of results.")
    path.write_text(f"{before}{START}\n\n{results_table(records)}\n{END}{after}", encoding="utf-8")
