"""Look-ups in the language study's records."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from evaluation.language.settings import LABELS, PEERS, SETTINGS, arm_recipe, tricore_recipe
from evaluation.records import Row, read_rows
from tricore_hf.train.recipe import Recipe


@dataclass(frozen=True)
class Comparison:
    """The records of one setting, at one size and precision, and on one corpus."""

    rows: list[Row]

    def of(self, stage: str, arm: str) -> list[Row]:
        return [row for row in self.rows if (row["stage"], row["arm"]) == (stage, arm)]

    def runs(self, arm: str) -> list[Row]:
        """A run for each seed."""
        return self._like_the_latest("run", arm, "seed")

    def sweep(self, arm: str) -> list[Row]:
        """A run for each rate, from the lowest."""
        rows = self._like_the_latest("sweep", arm, "learning_rate")
        return sorted(rows, key=lambda row: row["recipe"]["learning_rate"])

    def _like_the_latest(self, stage: str, arm: str, varied: str) -> list[Row]:
        """Runs at an earlier rate or length must not be mixed in."""
        if not (rows := self.of(stage, arm)):
            return []
        latest = Recipe.from_dict(rows[-1]["recipe"])
        alike = (x for x in rows if Recipe.from_dict(x["recipe"] | {varied: getattr(latest, varied)}) == latest)
        return list({x["recipe"][varied]: x for x in alike}.values())

    @property
    def arms(self) -> list[str]:
        return [arm for arm in LABELS if self.runs(arm)]

    @property
    def first(self) -> Row:
        return self.runs(self.arms[0])[0]

    @property
    def is_reduced(self) -> bool:
        versions = SETTINGS[self.first["setting"]]
        return versions[self.first["size"]] != versions["full"]

    @property
    def title(self) -> str:
        row, reduced = self.first, ", reduced for a CPU" if self.is_reduced else ""
        precision = ", in fp32" if row["recipe"]["mixed_precision"] == "no" else ""
        return f"{row['setting']}{reduced}{precision}{', smoke runs' if row['smoke'] else ''}"

    def mean(self, arm: str, metric: str) -> float:
        return fmean(row["metrics"][metric] for row in self.runs(arm))

    def step_seconds(self, arm: str) -> float | None:
        timings = self.of("timing", "tricore" if arm == "half" else arm)
        return timings[-1]["step_seconds"] if timings else None


def _current(rows: list[Row]) -> Comparison:
    """Without the records of a TriCore that its arm no longer stands for, as after a change to the recipe."""
    base = tricore_recipe(SETTINGS[rows[0]["setting"]][rows[0]["size"]], "any.txt", None)
    models = {arm: arm_recipe(base, arm).model for arm in LABELS if arm not in PEERS}
    return Comparison(
        [x for x in rows if x["arm"] in PEERS or Recipe.from_dict(x["recipe"]).model == models.get(x["arm"])]
    )


def comparisons(records: Path) -> list[Comparison]:
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in sorted(read_rows(records / "language.jsonl"), key=lambda row: list(SETTINGS).index(row["setting"])):
        key = (row["setting"], row["size"], row["smoke"], row["corpus"], row["recipe"]["mixed_precision"])
        groups.setdefault(key, []).append(row)
    return [x for x in map(_current, groups.values()) if x.arms]
