"""Writes performance.md and its plot from the benchmark's rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from evaluation.benchmark.cases import CASES, LINEAR_GROWTH, Case
from evaluation.markdown import duration, fill_template, machines, size, table
from evaluation.records import Row, read_rows

PEERS = {
    "reference": ("bedrock-tricore", "#E69F00", "o"),
    "gpt2": ("GPT-2", "#777777", "s"),
    "mamba2": ("Mamba2", "#009E73", "^"),
    "gated delta rule": ("gated delta rule", "#7B3294", "D"),
}


@dataclass(frozen=True)
class Comparison:
    case: Case
    ours: Row
    peer: str
    theirs: Row  # the peer's faster form

    @property
    def ratio(self) -> float:
        return self.theirs["median"] / self.ours["median"]

    @property
    def title(self) -> str:
        return self.case.name + self.ours["contender"].removeprefix("tricore")


def _family(row: Row) -> str:
    return row["contender"].split(", ")[0]


def comparisons(cases: list[Case], rows: list[Row]) -> Iterator[Comparison]:
    for case in cases:
        own = [row for row in rows if row["case"] == case.name]
        for ours in (row for row in own if _family(row) == "tricore"):
            for peer in PEERS:
                if forms := [row for row in own if _family(row) == peer]:
                    yield Comparison(case, ours, peer, min(forms, key=lambda row: row["median"]))


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _targets(cases: list[Case], rows: list[Row]) -> str:
    measured = {(x.case.name, x.ours["contender"], x.peer): x for x in comparisons(cases, rows)}
    lines = []
    for case in cases:
        for (ours, peer), target in case.targets.items():
            line = [case.name + ours.removeprefix("tricore"), PEERS[peer][0]]
            if (x := measured.get((case.name, ours, peer))) is None:
                lines.append([*line, "", "", "not measured", f"{target:.3g}×", ""])
                continue
            times = [duration(row["median"]) for row in (x.ours, x.theirs)]
            lines.append([*line, *times, f"{x.ratio:.3g}×", f"{target:.3g}×", _verdict(x.ratio >= target)])
            if limit := case.memory_target:
                peaks = x.ours["peak_bytes"], x.theirs["peak_bytes"]
                share = peaks[0] / peaks[1]
                result = [f"{share:.3g}× its size", f"at most {limit}×", _verdict(share <= limit)]
                lines.append(["its peak memory", line[1], *map(size, peaks), *result])
    return table(["Case", "Peer", "Ours", "Peer's", "Ratio", "Target", ""], lines)


def _losses(cases: list[Case], rows: list[Row]) -> str:
    lines = [f"- {x.title}: {x.ratio:.2f}× against {PEERS[x.peer][0]}" for x in comparisons(cases, rows) if x.ratio < 1]
    return "\n".join(["Where TriCore is slower:\n", *lines]) if lines else "TriCore is slower in no measured case."


def _growth(rows: list[Row]) -> str:
    ours = {row["case"]: row for row in rows if row["contender"] == "tricore"}
    lines = [
        [f"{shape.length:,}", duration(row["median"] / shape.length), size((row["peak_bytes"] or 0) / shape.length)]
        for shape in LINEAR_GROWTH
        if (row := ours.get(f"training step: {shape}"))
    ]
    header = ["Tokens in the row", "Time per token", "Peak memory per token"]
    return f"A training step's cost per token, as one row grows:\n\n{table(header, lines)}\n\n" if lines else ""


def _every_row(cases: list[Case], rows: list[Row]) -> str:
    lines = [
        [
            case.name if index == 0 else "",
            row["contender"],
            *(duration(row[key]) for key in ("median", "p20", "p80", "first_call")),
            "–" if row["peak_bytes"] is None else size(max(0, row["peak_bytes"])),
        ]
        for case in cases
        for index, row in enumerate(row for row in rows if row["case"] == case.name)
    ]
    return table(["Case", "Contender", "Median", "20%", "80%", "First call", "Peak memory"], lines)


def _section(cases: list[Case], rows: list[Row]) -> str:
    if not rows:
        return f"Not measured.\n\n{_targets(cases, rows)}"
    where = f"Measured on {machines(rows)}, with the {rows[0]['backend']} backend."
    if missing := [case.name for case in cases if all(row["case"] != case.name for row in rows)]:
        where += f" Not measured: {'; '.join(missing)}."
    return f"{where}\n\n{_targets(cases, rows)}\n\n{_losses(cases, rows)}\n\n{_growth(rows)}{_every_row(cases, rows)}"


def _plot(measured: dict[str, list[Row]], path: Path) -> None:
    panels = {rows[0]["hardware"]: list(comparisons(CASES[kind], rows)) for kind, rows in measured.items() if rows}
    titles = {name: list(dict.fromkeys(x.title for x in found)) for name, found in panels.items()}
    heights = [len(x) + 3 for x in titles.values()]
    figure = Figure((11, 0.24 * sum(heights) + 0.5), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, found) in zip(all_axes, panels.items(), strict=True):
        for peer, (label, colour, marker) in PEERS.items():
            if points := [(x.ratio, titles[name].index(x.title)) for x in found if x.peer == peer]:
                axes.scatter(*zip(*points, strict=True), color=colour, marker=marker, label=label, zorder=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(titles[name])), titles[name], fontsize=9)
        axes.set(title=name, xscale="log", ylim=(len(titles[name]) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.25)
        if found:
            axes.legend(loc="lower right", fontsize=9)
    all_axes[-1].set_xlabel("The peer's time over TriCore's. Left of the line, TriCore is slower.")
    figure.savefig(path, dpi=100)


def write_report(records: Path, folder: Path) -> Path:
    measured = {kind: read_rows(records / f"benchmark-{kind}.jsonl") for kind in CASES}
    if not any(measured.values()):
        raise FileNotFoundError(f"{records} holds no rows of the benchmark.")
    folder.mkdir(parents=True, exist_ok=True)
    _plot(measured, folder / "performance.png")
    page = fill_template(
        Path(__file__).with_name("performance_template.md"),
        **{kind: _section(CASES[kind], rows) for kind, rows in measured.items()},
    )
    (folder / "performance.md").write_text(page, encoding="utf-8")
    return folder / "performance.md"
