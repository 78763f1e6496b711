"""Scores examples by whether a model would write exactly their completions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from tricore_hf.data.examples.encoding import Encoder, as_in_training, ids_of
from tricore_hf.data.examples.rows import Example
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.sources.base import Batch, Metrics, Predict
from tricore_hf.train.sources.packing import padded_batch

_LONG = 4096  # tokens, from which an example is read alone
_SIZES_PER_DOUBLING = 3
# Is given each example, its tokens, and whether each of its completions was matched.
OnScored = Callable[[Example, np.ndarray, list[bool]], None]


def completion_spans(encoded: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(encoded < 0, append=False)) + 1
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _batches(group: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Batch]]:
    """Examples of about one length go together. A long one has targets only from its first completion on."""
    by_size = defaultdict(list)
    for place, encoded in enumerate(group):
        if len(encoded) < _LONG:
            by_size[int(_SIZES_PER_DOUBLING * math.log2(len(encoded)))].append(place)
        else:
            targets = padded_batch([encoded[completion_spans(encoded)[0].start - 1 :]])["targets"]
            yield [place], {"input_ids": torch.from_numpy(ids_of(encoded[None, :-1])), "targets": targets}
    yield from ((places, padded_batch([group[x] for x in places])) for places in by_size.values())


def score_examples(
    predict: Predict, encoder: Encoder, examples: Iterable[Example], on_scored: OnScored | None = None
) -> Metrics:
    """The share of the completions that are matched, the share of the commonest one, and the loss of their tokens.

    Greedy decoding writes a completion if each of its tokens, and the end after it, is the likeliest given those
    before. So one pass decides it, and nothing is generated.
    """
    answers, matched, nats, count = Counter[int](), 0, 0.0, 0
    for group, encoded in encoder.in_groups(as_in_training(examples, encoder.tokenizer)):
        verdicts: dict[int, list[bool]] = {}
        for places, batch in _batches(encoded):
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
