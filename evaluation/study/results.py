"""Look-ups in the study's records."""

from operator import itemgetter
from pathlib import Path

import numpy as np

from evaluation.records import Row, read_rows
from evaluation.study.arms import SEEDS
from tricore_hf.data.tasks.tracks import TRACKS


class Results:
    def __init__(self, folder: Path) -> None:
        self.rows = read_rows(folder / "tracks.jsonl")
        self.decode = {
            path.stem.removeprefix("decode-"): read_rows(path) for path in sorted(folder.glob("decode-*.jsonl"))
        }
        if not self.rows:
            raise FileNotFoundError(f"{folder} holds no records of the study.")
        self.tracks = [track for track in TRACKS if any(row["recipe"]["track"] == track for row in self.rows)]
        self.synthetic_tracks = [track for track in self.tracks if TRACKS[track]]
        seeds = {row["recipe"]["seed"] for row in self.rows}
        self.seeds = [seed for seed in SEEDS if seed in seeds] + sorted(seeds - set(SEEDS))

    def all_runs(self, track: str, arm: str) -> list[Row]:
        return [row for row in self.rows if (row["recipe"]["track"], row["arm"]) == (track, arm)]

    def runs(self, track: str, arm: str) -> list[Row]:
        """The latest run of each seed."""
        by_seed = {row["recipe"]["seed"]: row for row in self.all_runs(track, arm)}
        return [by_seed[seed] for seed in self.seeds if seed in by_seed]

    def values(self, track: str, arm: str, metric: str) -> list[float]:
        return [row["metrics"][metric] for row in self.runs(track, arm) if row["metrics"].get(metric) is not None]

    def percents(self, track: str, arm: str, metric: str = "accuracy") -> list[float]:
        return [100 * value for value in self.values(track, arm, metric)]

    def floor(self, track: str) -> float | None:
        """In percent. Every run of a track is tested on the same samples, so any one has it."""
        rows = (row for row in self.rows if row["recipe"]["track"] == track and row["arm"] != "capacity")
        floor = next((row["metrics"].get("floor") for row in rows), None)
        return None if floor is None else 100 * floor

    def capacity(self) -> list[Row]:
        """The scores of the models that were trained at each number of live facts."""
        runs = self.all_runs("mutation", "capacity")
        return sorted(
            ({"facts": 2 * x["recipe"]["task"]["variables"], **x["metrics"]} for x in runs), key=itemgetter("facts")
        )

    def recall(self, arm: str, probe: str) -> tuple[list[Row], np.ndarray]:
        """One run's points of a probe on the mutation track, and every seed's percentages [seeds, points]."""
        curves = [row[probe] for row in self.runs("mutation", arm)]
        if not curves:
            return [], np.empty((0, 0))
        points = min(curves, key=len)
        return points, 100 * np.array([[x["accuracy"] for x in curve[: len(points)]] for curve in curves])
