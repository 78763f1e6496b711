"""The part of results.md on MQAR, the tracks without roles and sixteen hops."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from evaluation.markdown import duration, fill_template, machines, table
from evaluation.records import Row, read_rows
from tricore_hf.data.tasks.mqar import SCORED_SHAPES
from tricore_hf.train.recipe import Recipe

# State bytes and mean accuracy, read off the plot in Zoology's repository to about ±0.01.
ZOOLOGY = {
    "Gated DeltaNet": {17_000: 0.89, 67_000: 0.99},
    "DeltaNet": {34_000: 0.96},
    "RWKV-7": {17_000: 0.82},
    "Mamba-2": {17_000: 0.69, 34_000: 0.78},
}


def runs_by_name(records: Path) -> dict[str, list[Row]]:
    """The latest run of each experiment's seeds."""
    found: dict[str, dict[int, Row]] = {}
    for row in read_rows(records / "hard_tasks.jsonl"):
        found.setdefault(row["name"], {})[row["recipe"]["seed"]] = row
    return {name: list(runs.values()) for name, runs in found.items()}


def _trained_at(run: Row) -> str:
    return f"{max(task.length for task in Recipe.from_dict(run['recipe']).tasks()):,}"


def _mqar_table(runs: list[Row]) -> str:
    rows = []
    for run in runs:
        near = [
            f"{name} {score:.2f}"
            for name, scores in ZOOLOGY.items()
            for size, score in scores.items()
            if abs(size / run["state_bytes"] - 1) < 0.1
        ]
        scores = [f"{run['metrics'][f'pairs_{pairs}_accuracy']:.3f}" for _, pairs in SCORED_SHAPES]
        mean = f"**{run['metrics']['mean_accuracy']:.3f}**"
        rows.append(
            [f"{run['state_bytes']:,}", _trained_at(run), run["recipe"]["seed"], *scores, mean, ", ".join(near)]
        )
    shapes = [f"{pairs} in {tokens:,}" for tokens, pairs in SCORED_SHAPES]
    return table(["State bytes", "Longest training row", "Seed", *shapes, "Mean", "Zoology, at about that size"], rows)


def _draw_mqar(runs: list[Row], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for length, style in (("256", "o-"), ("1,024", "*")):
        points = sorted((x["state_bytes"], x["metrics"]["mean_accuracy"]) for x in runs if _trained_at(x) == length)
        if points:
            label = f"TriCore, trained on rows up to {length}"
            axes.plot(*zip(*points, strict=True), style, color="#0072B2", markersize=8, label=label)
    for (name, scores), colour in zip(ZOOLOGY.items(), ("#009E73", "#CC79A7", "#777777", "#E69F00"), strict=True):
        axes.plot(list(scores), list(scores.values()), "D", fillstyle="none", color=colour, label=f"{name}, Zoology")
    axes.set(xscale="log", xlabel="State in bytes", ylabel="Mean accuracy on MQAR")
    axes.set_xticks([17_000, 34_000, 67_000], ["17,000", "34,000", "67,000"])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _accuracies(experiments: dict[str, list[Row]], prefix: str) -> str:
    def percents(runs: list[Row], metric: str) -> str:
        return ", ".join(f"{100 * x['metrics'][metric]:.2f}" for x in runs if metric in x["metrics"]) or "–"

    rows = [
        [
            f"`{name}.yaml`",
            f"{runs[0]['parameters']:,}",
            f"{runs[0]['state_bytes']:,}",
            ", ".join(str(x["recipe"]["seed"]) for x in runs),
            percents(runs, "accuracy"),
            percents(runs, "stretched_accuracy"),
            percents(runs[:1], "floor"),
            duration(median(x["train_seconds"] for x in runs)),
        ]
        for name, runs in experiments.items()
        if name.startswith(prefix)
    ]
    header = ["Recipe", "Parameters", "State bytes", "Seeds", "Accuracy, %", "At 4× the gap", "Floor", "Training"]
    return table(header, rows) if rows else "Not measured."


def hard_tasks_section(records: Path, folder: Path) -> str:
    experiments = runs_by_name(records)
    mqar = [run for name, runs in experiments.items() if name.startswith("mqar") for run in runs]
    if mqar:
        _draw_mqar(mqar, folder / "mqar.png")
    figure = "![Mean accuracy on MQAR against the size of the state](mqar.png)"
    return fill_template(
        Path(__file__).with_name("template.md"),
        machines=machines(run for runs in experiments.values() for run in runs),
        mqar=f"{figure}\n\n{_mqar_table(mqar)}" if mqar else "Not measured.",
        no_roles=_accuracies(experiments, "no_roles"),
        sixteen_hop=_accuracies(experiments, "sixteen_hop"),
    )
