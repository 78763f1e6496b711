"""Scores examples by whether a model would write exactly their completions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch

from tricore_hf.data.examples.encoding import Encoder, as_in_training, ids_of
from tricore_hf.data.examples.rows import Example
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.sources.base import Batch, Metrics, Predict
from tricore_hf.train.sources.packing import padded_batch

_LONG = 4096  # tokens, from which an example has no targets before its completions
_SIZES_PER_DOUBLING = 3
# Is given each example, its tokens, and whether each of its completions was matched.
OnScored = Callable[[Example, np.ndarray, list[bool]], None]


def completion_spans(encoded: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(encoded < 0, append=False)) + 1
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _long_batch(rows: Sequence[np.ndarray]) -> Batch:
    """Padded on the right, with targets only from the first completion on."""
    first = min(completion_spans(x)[0].start for x in rows) - 1
    ids = np.zeros((len(rows), max(map(len, rows)) - 1), np.int32)
    for row, encoded in zip(ids, rows, strict=True):
        row[: len(encoded) - 1] = ids_of(encoded[:-1])
    return {"input_ids": torch.from_numpy(ids), "targets": padded_batch([x[first:] for x in rows])["targets"]}


def _batches(group: Sequence[np.ndarray], long_rows: int) -> Iterator[tuple[Sequence[int], Batch]]:
    """Examples of about one length go together."""
    by_size = defaultdict(list)
    for place, encoded in enumerate(group):
        by_size[len(encoded) >= _LONG, int(_SIZES_PER_DOUBLING * math.log2(len(encoded)))].append(place)
    for (is_long, _), alike in by_size.items():
        for places in batched(alike, long_rows if is_long else len(alike)):
            yield places, (_long_batch if is_long else padded_batch)([group[x] for x in places])


def score_examples(
    predict: Predict,
    encoder: Encoder,
    examples: Iterable[Example],
    on_scored: OnScored | None = None,
    long_rows: int = 1,
) -> Metrics:
    """The share of the completions that are matched, the share of the commonest one, and the loss of their tokens.

    Greedy decoding writes a completion if each of its tokens, and the end after it, is the likeliest given those
    before. So one pass decides it, and nothing is generated. Long examples are read `long_rows` at a time.
    """
    answers, matched, nats, count = Counter[int](), 0, 0.0, 0
    for group, encoded in encoder.in_groups(as_in_training(examples, encoder.tokenizer), long_rows):
        verdicts: dict[int, list[bool]] = {}
        for places, batch in _batches(encoded, long_rows):
            losses, likeliest = predict(batch)
            is_target, unscored = batch["targets"] != IGNORED_LABEL, batch["input_ids"].shape[1] - losses.shape[1] + 1
            nats, count = nats + float(losses.double().sum()), count + int(is_target.sum())
            for place, is_right in zip(places, (likeliest == batch["targets"]).numpy(), strict=True):
                spans = completion_spans(encoded[place])
                verdicts[place] = [bool(is_right[x.start - unscored : x.stop - unscored].all()) for x in spans]
        for place, example in enumerate(group):
            matched += sum(verdicts[place])
            answers.update(hash(x.strip()) for x in example.completions)
            if on_scored is not None:
                on_scored(example, encoded[place], verdicts[place])
    total = answers.total()
    return {"exact_match": matched / total, "commonest_answer": max(answers.values()) / total, "loss": nats / count}
