"""Windows of tokens as batches, and the scores of a text that is read in them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tricore_hf.data.corpus.tokens import Tokens
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.metrics import formulas
from tricore_hf.train.sources.base import Batch, Metrics, Predict

_TOKENS_PER_READ = 2**18


def resets_state(architecture: str, tokens: Tokens) -> bool:
    """Other models read on across documents. GPT-2 has no mask for them, so new positions would only mislead it."""
    return tokens.is_packed and architecture == "tricore"


def as_batch(windows: np.ndarray, resets: bool) -> Batch:
    """A batch from windows [rows, context + 1] of tokens."""
    ids = windows["id"].astype(np.int64)
    arrays = {"input_ids": ids[:, :-1], "targets": ids[:, 1:].copy()}
    if resets:
        places = np.arange(windows.shape[1] - 1)
        arrays["position_ids"] = places - np.maximum.accumulate(places * windows["starts"][:, :-1], axis=1)
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


def _rows(tokens: Tokens, length: int, shared: int) -> Iterator[np.ndarray]:
    """Rows of `length` new tokens after `shared` of the row before, a few at a time. The last may be shorter."""
    per_read = max(1, _TOKENS_PER_READ // length) * length
    for start in range(0, len(tokens) - shared, per_read):
        part = tokens[start : start + per_read + shared].read()
        if whole := (len(part) - shared) // length * length:
            yield np.lib.stride_tricks.sliding_window_view(part, length + shared)[::length]
        if whole + shared < len(part):
            yield part[None, whole:]


def _prefixed_batch(rows: np.ndarray, prefix: Sequence[int], resets: bool) -> Batch:
    """Each row is read after the prefix, and each later document after a BOS in the place of its separator."""
    windows = np.concatenate([np.zeros((len(rows), len(prefix)), rows.dtype), rows], axis=1)
    windows["id"][:, : len(prefix)] = prefix
    separates = windows["starts"][:, 1:] & (windows["bytes"][:, :-1] == 0)
    windows["starts"][:, :-1] = separates
    batch = as_batch(windows, resets)
    batch["input_ids"][torch.from_numpy(separates)] = prefix[-1]
    batch["targets"][:, : len(prefix) - 1] = IGNORED_LABEL
    return batch


def score_windows(
    predict: Predict, tokens: Tokens, context: int, architecture: str, prefix: Sequence[int] = ()
) -> Metrics:
    """Score a text in consecutive windows that each start from an empty state.

    `prefix` is what the tokenizer puts before a text, such as a BOS. It starts every window, and is never scored.
    Without one, nothing predicts the text's first token, so that token and its bytes are left out.
    """
    shared, resets = int(not prefix), resets_state(architecture, tokens)
    nats, correct, text_bytes = 0.0, 0, 0
    for rows in _rows(tokens, context - len(prefix[1:]), shared):
        batch = _prefixed_batch(rows, prefix, resets) if prefix else as_batch(rows, resets)
        losses, likeliest = predict(batch)
        nats += float(losses.double().sum())
        correct += int((likeliest == batch["targets"]).sum())
        text_bytes += int(rows["bytes"][:, shared:].sum())
    count = len(tokens) - shared
    return formulas.perplexity(nats, count) | formulas.bits_per_byte(nats, text_bytes) | {"accuracy": correct / count}
