"""Writes performance.md and its plot from the benchmark's rows."""

from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from evaluation.benchmark import memory_limit
from evaluation.benchmark.cases import CASES, LINEAR_GROWTH
from evaluation.benchmark.inference_cases import INFERENCE
from evaluation.benchmark.measuring import Case
from evaluation.benchmark.models import SIZES
from evaluation.pages import write_page
from evaluation.records import Row, read_rows
from tricore_hf.plotting import panels, save, style

# Each peer's label, and the model whose colour it has.
PEERS = {
    "gpt2": ("GPT-2", "gpt2"),
    "mamba2": ("Mamba-2", "mamba2"),
    "gated delta rule": ("gated delta rule", "gated_deltanet"),
    "reference": ("the reference", "reference"),
    "llama.cpp": ("llama.cpp", "llama.cpp"),
}
_VECTOR_INSTRUCTIONS = {"AVX2", "NEON"}


@dataclass(frozen=True)
class Race:
    """One form of TriCore in one case, and each peer's fastest form, from the fastest peer."""

    case: Case
    ours: Row
    peers: dict[str, Row]
    limit: Row | None

    @property
    def title(self) -> str:
        return ", ".join(dict.fromkeys(self.ours["case"].split(", ") + self.ours["contender"].split(", ")[1:]))

    @property
    def rival(self) -> str:
        """The fastest peer."""
        return next(iter(self.peers))

    def ratio(self, peer: str = "") -> float:
        return self.peers[peer or self.rival]["median"] / self.ours["median"]

    def label(self, peer: str = "") -> str:
        """llama.cpp's names its file, and says so if it is a slow build, which would flatter TriCore."""
        label, row = PEERS[peer or self.rival][0], self.peers[peer or self.rival]
        if "built_with" not in row:
            return label
        is_slow = not _VECTOR_INSTRUCTIONS.intersection(row["built_with"])
        return f"{label}{' built without AVX2' * is_slow} ({row['contender'].split(', ')[1]})"

    def rate(self, row: Row) -> str:
        """Tokens a second."""
        rate = self.case.tokens / row["median"]
        return f"{rate:,.{0 if rate >= 100 else 1}f}" if rate else "–"


def read_devices(records: Path) -> dict[str, list[Row]]:
    return {kind: read_rows(records / f"benchmark-{kind}.jsonl") for kind in CASES}


def races(kind: str, rows: list[Row]) -> list[Race]:
    found = []
    for case in CASES[kind]:
        own, peers = [row for row in rows if row["case"] == case.name], dict[str, Row]()
        for row in sorted(own, key=itemgetter("median")):
            if (family := row["contender"].split(", ")[0]) in PEERS:
                peers.setdefault(family, row)
        limit = next((row for row in own if row["contender"] == memory_limit.NAME), None)
        if peers or case in INFERENCE:
            found += [Race(case, row, peers, limit) for row in own if row["contender"].startswith("tricore")]
    return found


def _draw(devices: list[list[Race]], path: Path) -> None:
    heights = [len(found) + 4 for found in devices]
    figure, every = panels(1, len(devices), (11, 0.25 * sum(heights) / len(devices) + 0.5), height_ratios=heights)
    for axes, found in zip(every, devices, strict=True):
        for marker, (peer, (label, model)) in enumerate(PEERS.items()):
            if ratios := {place: x.ratio(peer) for place, x in enumerate(found) if peer in x.peers}:
                look = style(model, marker) | {"linestyle": "", "markersize": 6}
                axes.plot(list(ratios.values()), list(ratios), label=label, **look)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(found)), [x.title for x in found], fontsize=9)
        axes.set(title=found[0].ours["hardware"], xscale="log", ylim=(len(found) - 0.5, -0.5))
        axes.set_xlabel("The baseline's time over TriCore's. Left of the line, TriCore is slower.")
        axes.xaxis.set(major_formatter="{x:g}×", minor_formatter="")
    save(figure, path)


def write(records: Path, page: Path) -> None:
    measured = read_devices(records)
    if not any(measured.values()):
        raise FileNotFoundError(f"{records} holds no rows of the benchmark.")
    if devices := [found for kind, rows in measured.items() if (found := [x for x in races(kind, rows) if x.peers])]:
        _draw(devices, page.with_suffix(".png"))
    parts = {"cases": CASES, "inference": INFERENCE, "growth": LINEAR_GROWTH, "sizes": SIZES}
    write_page(page, [], measured=measured, races=races, **parts)
