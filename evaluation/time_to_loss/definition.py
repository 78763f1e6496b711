"""The language study's models for the books, with a learned tokenizer, in whole schedules of several lengths."""

from functools import cache, partial
from typing import Any

import torch

from evaluation.comparison import Arm, Comparison, Study, Sweep
from evaluation.language.definition import PEERS, tricore_recipe, twin
from evaluation.records import Row
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.tokens import read_corpus
from tricore_hf.train.card import ARCHITECTURE_NAMES
from tricore_hf.train.loop import Training
from tricore_hf.train.sources.text import score_text

MODELS = ("tricore", *PEERS)
TARGET = 1.8  # bits per byte
VOCABULARY = 2048
LENGTHS = (640, 1280, 2560, 5120, 10240)
SWEPT = 1280  # the sweep's best run is also the first point of the curve
TUNING_BYTES = 2**18


def train_and_score(training: Training, text: str) -> Row:
    """The run's held-out part, the end of the training text, chooses the rate. Its metrics are of the other `text`."""
    row = training.run()
    tokens = read_corpus(Corpus(text), training.source.tokenizer, training.recipe.validation_max_tokens)
    return row | {"validation": row["metrics"], "metrics": score_text(training.predict, tokens, training.recipe)}


def _lies_towards_the_target(model: str, steps: int, comparison: Comparison) -> bool:
    """Lengths are added on one side of the swept one, until two of them enclose the target."""
    if steps == SWEPT:
        return True
    neighbour = comparison.values(f"{model}:{steps // 2 if steps > SWEPT else steps * 2}", "bits_per_byte")
    return bool(neighbour) and (neighbour[0] > TARGET) == (steps > SWEPT)


@cache
def arms(text: str, validation_text: str, precision: Any, corpus: str, training_tokens: int) -> dict[str, Arm]:
    base = tricore_recipe("books", "cpu", text, None, precision).changed(
        train_tokenizer=VOCABULARY,
        validation_fraction=round(min(0.1, TUNING_BYTES / training_tokens), 6),
        validation_max_tokens=4_000_000,
        learning_rate=0.006,
        evaluations=0,
    )
    probe, found = partial(train_and_score, text=validation_text), {}
    for model in MODELS:
        recipe = base if model == "tricore" else twin(base, model, VOCABULARY)
        recipe = recipe.changed(compile=recipe.compile and not torch.cuda.is_available())  # a CUDA graph starts sooner
        sweep = Sweep(recipe.changed(steps=SWEPT), 2.0, probe)
        for steps in sorted(LENGTHS, key=lambda steps: steps != SWEPT):
            needed = partial(_lies_towards_the_target, model, steps)
            label = ARCHITECTURE_NAMES[model]
            found[f"{model}:{steps}"] = Arm(label, recipe.changed(steps=steps), (42,), sweep, probe, 0, needed)
    return found


STUDY = Study("time_to_loss", arms)
