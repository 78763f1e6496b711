"""The tracks' part of results.md."""

from pathlib import Path
from statistics import mean, median

from evaluation.markdown import duration, fill_template, machines, size, table
from evaluation.records import Row
from evaluation.study import published
from evaluation.study.arms import LABELS, arms_of
from evaluation.study.figures import DECODERS, draw_overview
from evaluation.study.results import Results
from evaluation.study.statistics import describe_welch, mean_and_deviation, reproduces_contrast

_MAIN_ARMS = ("default", "no_roles", "reference", "gpt2", "gpt2_long")
_SMOKE_NOTE = "**These are smoke runs of a few steps, and their scores mean nothing.** "
_SCORE_SLACK = 1.0  # points of accuracy


def _verdict(reproduced: bool) -> str:
    return "reproduced" if reproduced else "**not reproduced**"


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"


def _headline(results: Results) -> str:
    rows = [
        [
            f"`{track}`",
            *(mean_and_deviation(results.percents(track, arm)) for arm in _MAIN_ARMS),
            _percent(results.floor(track)),
            *(_percent(published.ACCURACY.get(track, {}).get(arm)) for arm in ("reference", "gpt2")),
        ]
        for track in results.tracks
    ]
    return table(
        ["Track", *(LABELS[x] for x in _MAIN_ARMS), "Floor", "Published TriCore", "Published Transformer"], rows
    )


def _where_gpt2_leads(results: Results) -> str:
    leads = [
        f"{LABELS[arm]} on `{track}`"
        for track in results.tracks
        for arm in ("gpt2", "gpt2_long")
        if (ours := results.percents(track, "default")) and mean(results.percents(track, arm) or [0]) > mean(ours)
    ]
    return f"Ahead of our defaults: {'; '.join(leads)}." if leads else "No baseline is ahead of our defaults."


def _worst_seeds(results: Results) -> str:
    metrics = ("accuracy", "stretched_accuracy", "reference_samples_accuracy")
    rows = [
        [f"`{track}`", *(_percent(min(results.percents(track, "default", x), default=None)) for x in metrics)]
        for track in results.synthetic_tracks
    ]
    return table(["Track", "Test set", "At 4× the gap", "On the reference's own samples"], rows)


def _perplexities(results: Results) -> str:
    arms = ("default", "reference", "gpt2", "gpt2_long")
    rows = [
        [f"`{track}`", *(mean_and_deviation(results.values(track, x, "perplexity")) for x in arms), *theirs.values()]
        for track, theirs in published.PERPLEXITY.items()
        if track in results.tracks
    ]
    return table(["Track", *(LABELS[x] for x in arms), "Published TriCore", "Published Transformer"], rows)


def _contrasts(results: Results) -> str:
    rows = []
    for track, theirs in published.ACCURACY.items():
        if not (full := results.percents(track, "reference")):
            continue
        for arm, score in theirs.items():
            if not (ours := results.percents(track, arm)):
                continue
            if arm == "reference":
                test, reproduced = "", mean(ours) >= score - _SCORE_SLACK
            else:
                test, reproduced = (
                    describe_welch(full, ours),
                    reproduces_contrast(full, ours, theirs["reference"] - score),
                )
            verdict = _verdict(reproduced)
            if arm != "reference" and min(len(full), len(ours)) < 2:
                verdict = "not tested: one seed"
            elif arm == "reference" and track not in results.synthetic_tracks:
                verdict = "not comparable: other data"
            rows.append([f"`{track}`", LABELS[arm], f"{score:.2f}", mean_and_deviation(ours), test, verdict])
    return table(["Track", "Arm", "Published", "Measured", "Against the full model", "Verdict"], rows)


def _details(results: Results) -> str:
    rows = []
    for track, arm, metric, description, theirs in published.DETAILS:
        if ours := results.values(track, arm, metric):
            if metric.endswith("accuracy"):
                reproduced = mean(ours) >= theirs - _SCORE_SLACK / 100
            else:
                reproduced = abs(mean(ours) - theirs) <= max(_SCORE_SLACK / 100, 0.1 * theirs)
            rows.append([f"`{track}`", description, f"{theirs:.4g}", mean_and_deviation(ours, 4), _verdict(reproduced)])
    return table(["Track", "Quantity, from 0 to 1", "Published", "Measured", "Verdict"], rows)


def _recall(results: Results, probe: str, along: str, title: str) -> str:
    points, ours = results.recall("default", probe)
    _, theirs = results.recall("reference", probe)
    extra, extra_title = ("floor", "Floor") if along == "facts" else ("state_bytes", "State, bytes")
    rows = [
        [
            f"{point[along]:,}",
            mean_and_deviation(ours[:, i].tolist()),
            _percent(ours[:, i].min()),
            mean_and_deviation(theirs[:, i].tolist() if i < theirs.shape[1] else []),
            _percent(100 * point[extra]) if extra == "floor" else f"{point[extra]:,}",
        ]
        for i, point in enumerate(points)
    ]
    return table([title, LABELS["default"], "Our worst seed", LABELS["reference"], extra_title], rows)


def _capacity(results: Results) -> str:
    rows = [[x["facts"], _percent(100 * x["accuracy"]), _percent(100 * x["floor"])] for x in results.capacity()]
    return table(["Live facts", LABELS["capacity"], "Floor"], rows)


def crossover(rows: list[Row], model: str) -> int | None:
    """The shortest measured context from which on `model` is always faster than GPT-2."""
    seconds = {(row["model"], row["context"]): row["median"] for row in rows}
    found = None
    for context in sorted({row["context"] for row in rows}, reverse=True):
        if seconds[model, context] >= seconds["gpt2", context]:
            break
        found = context
    return found


def _decode(rows: list[Row]) -> str:
    cells = {(row["model"], row["context"]): row for row in rows}
    contexts = sorted({row["context"] for row in rows})
    lines = [
        [f"{n:,}", *(size(cells[x, n]["bytes"]) for x in ("tricore", "gpt2"))]
        + [duration(cells[x, n]["median"]) for x in DECODERS]
        for n in contexts
    ]
    crossovers = []
    for model in ("tricore", "stream"):
        start = crossover(rows, model)
        where = "not faster at the longest context" if start is None else f"faster from {start:,} tokens on"
        crossovers.append(f"{DECODERS[model][0]} is {where}{', the shortest measured' * (start == contexts[0])}")
    header = ["Context", "TriCore's state", "GPT-2's cache", *(label for label, _ in DECODERS.values())]
    return f"On {machines(rows)}:\n\n{table(header, lines)}\n\nThe crossover with GPT-2: {'; '.join(crossovers)}."


def _rate(row: Row) -> float:
    return row["recipe"]["learning_rate"]


def _sweep(results: Results) -> str:
    def describe(row: Row) -> str:
        scores = row["validation"]
        score = f"{100 * scores['accuracy']:.1f}%" if "floor" in scores else f"loss {scores['loss']:.3f}"
        return f"{_rate(row):.2g}: {score}"

    rows = [
        [
            f"`{track}`",
            "; ".join(map(describe, sorted(results.all_runs(track, "gpt2_sweep"), key=_rate))),
            f"{_rate(runs[0]):.2g}",
        ]
        for track in results.tracks
        if (runs := results.runs(track, "gpt2"))
    ]
    return table(["Track", "Rate: validation score", "Chosen"], rows)


def _every_run(results: Results) -> str:
    rows = [
        [
            f"`{track}`",
            LABELS[arm],
            ", ".join(map(_percent, results.percents(track, arm))),
            ""
            if arm == "default"
            else describe_welch(results.percents(track, "default"), results.percents(track, arm)),
            f"{runs[0]['parameters']:,}",
            f"{runs[0]['recipe']['steps']:,}",
            f"{median(row['train_seconds'] for row in runs):.1f}",
            ", ".join(dict.fromkeys(row["hardware"] for row in runs)),
        ]
        for track in results.tracks
        for arm in arms_of(track)
        if (runs := results.runs(track, arm))
    ]
    return table(
        ["Track", "Arm", "Accuracy by seed", "Against our defaults", "Parameters", "Steps", "Seconds", "On"], rows
    )


def tracks_section(records: Path, folder: Path) -> str:
    results = Results(records)
    draw_overview(results, folder / "overview.png")
    return fill_template(
        Path(__file__).with_name("template.md"),
        seeds=", ".join(map(str, results.seeds)),
        machines=machines(results.rows),
        headline=_headline(results),
        where_gpt2_leads=_where_gpt2_leads(results),
        worst_seeds=_worst_seeds(results),
        perplexities=_perplexities(results),
        recall_by_length=_recall(results, "recall_by_length", "tokens", "Tokens"),
        recall_by_facts=_recall(results, "recall_by_facts", "facts", "Live facts"),
        capacity=_capacity(results),
        smoke_note=_SMOKE_NOTE if results.rows[0].get("smoke") else "",
        backends=", ".join(sorted({row["backend"] for row in results.rows if row["backend"]})),
        contrasts=_contrasts(results),
        details=_details(results),
        decode="\n\n".join(map(_decode, results.decode.values())) or "Not measured.",
        sweep=_sweep(results),
        every_run=_every_run(results),
    )
