"""Scores the study's models, cell by cell. A cell's count is stored as it grows, so a stopped one goes on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from evaluation.babilong.definition import LENGTHS, READER, SHIPPED_READER, lengths_of, tasks_of
from evaluation.comparison import Comparison
from evaluation.records import Row, add_rows, provenance, read_rows
from tricore_hf.data.babilong import BYTES_PER_TOKEN, Split, as_example, samples
from tricore_hf.data.examples.background import Background
from tricore_hf.data.examples.rows import Example
from tricore_hf.digest_tricore import folder_digest
from tricore_hf.loading import load_model
from tricore_hf.pretrained import pretrained_path
from tricore_hf.train.example_evaluation import score_model
from tricore_hf.train.scoring import long_rows_per_call

BOOKS, OTHER = "books", "other"  # the kinds of background that are scored in
OTHER_LENGTH = "128K"
_TOKENS_PER_STORE = 2_000_000
_SMOKE_SAMPLES, _SMOKE_TOKENS = 2, 1000
_IDENTITY = ("weights_digest", "split", "task", "length", "kind")


def scores_path(records: Path) -> Path:
    return records / "babilong_scores.jsonl"


def identity(cell: Row) -> tuple[object, ...]:
    return tuple(cell[name] for name in _IDENTITY)


@dataclass(frozen=True)
class Scorer:
    babi: Path
    backgrounds: Mapping[str, Background]
    split: Split
    models: Path
    records: Path

    def cells(self, comparison: Comparison, arm: str) -> Iterator[tuple[Row, Row]]:
        """Each run of the arm, with each cell that it needs."""
        places = [(length, BOOKS) for length in lengths_of(comparison.setup, arm)]
        if OTHER in self.backgrounds and comparison.setup["task"] == READER:
            places.append((OTHER_LENGTH, OTHER))
        for place, run in enumerate(comparison.runs(arm)):
            for task, (length, kind) in ((x, y) for x in tasks_of(comparison.setup) for y in places):
                most = _SMOKE_TOKENS if comparison.smoke else LENGTHS[OTHER_LENGTH].tokens if place else float("inf")
                if LENGTHS[length].tokens <= most:
                    yield (
                        run,
                        dict(zip(_IDENTITY, (run["weights_digest"], self.split, task, length, kind), strict=True)),
                    )

    def score(self, run: Row, cell: Row) -> None:
        (tokens, wanted), background = LENGTHS[cell["length"]], self.backgrounds[cell["kind"]]
        title = (
            f"{run['setup']['task']} {run['arm']}, seed {run['recipe']['seed']}, on {cell['task']} at {cell['length']}"
        )
        if tokens * BYTES_PER_TOKEN > len(background):
            print(f"{title}: left out, because {background.account.location} is shorter than one sample.")
            return
        cell = cell | {"background": background.fingerprint if tokens else None, "samples": 0, "correct": 0}
        stored = (x for x in read_rows(scores_path(self.records)) if identity(x) == identity(cell))
        cell = next((x for x in stored if x["background"] == cell["background"]), cell)
        if cell.get("is_done"):
            return
        count = _SMOKE_SAMPLES if run["smoke"] else wanted if run["setup"]["background"] else None
        rows = samples(self.babi, cell["task"], self.split, background, tokens, count, cell["samples"])
        examples = (Example.of(**as_example(x)) for x in rows)
        shipped = Path(pretrained_path(SHIPPED_READER))
        is_shipped = run["weights_digest"] == folder_digest(shipped)  # then its cells can be scored on any machine
        model, tokenizer = load_model(str(shipped if is_shipped else self.models / run["folder"]))
        per_store = max(long_rows_per_call(model), _TOKENS_PER_STORE // max(tokens, 1000))
        while not cell.get("is_done"):
            if group := list(islice(examples, per_store)):
                cell["correct"] += round(len(group) * score_model(model, tokenizer, group)["exact_match"])
                cell["samples"] += len(group)
            cell |= {"is_done": not group} | provenance(model.device)
            add_rows(scores_path(self.records), [cell], identity)
        print(f"{title}, in {cell['kind']}: {cell['correct']} of {cell['samples']}", flush=True)
