"""Training and scoring on text."""

import numpy as np
import torch
from torch.nn import functional

from tricore_hf.data.task import stream_seed
from tricore_hf.data.text import python_source, read_text
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.metrics import formulas
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Batch, Metrics, Predict, Source, shuffled_item

QUICK_VALIDATION_TOKENS = 32768


def text_splits(recipe: Recipe) -> dict[str, np.ndarray]:
    """The train, validation and test tokens. A user's text has one held-out part, which serves as both."""
    if recipe.text is not None:
        tokens = read_text(recipe.text)
        cut = int(len(tokens) * (1 - recipe.validation_fraction))
        return {"train": tokens[:cut], "validation": tokens[cut:], "test": tokens[cut:]}
    if recipe.dataset is None:
        return python_source()
    from datasets import load_dataset

    dataset = load_dataset(recipe.dataset, recipe.track).with_format("numpy")
    return {name: split[:]["input_ids"].flatten() for name, split in dataset.items()}


class TextSource(Source):
    """Windows of a text whose end is held out. No window crosses the cut."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = byte_tokenizer()
        self.row_length = self.longest_row = recipe.context
        self.generation_defaults = {"max_new_tokens": 400, "do_sample": True, "temperature": 0.8}
        self.splits = text_splits(recipe)
        training, validation = len(self.splits["train"]), len(self.splits["validation"])
        if min(training, validation) <= recipe.context:
            raise ValueError(
                f"{recipe.text or recipe.track} is too short: it leaves {training} tokens to train on and "
                f"{validation} to validate on, and each part needs more than the context of {recipe.context}. "
                "Use more text or a smaller --context."
            )

    def _window(self, index: int) -> np.ndarray:
        """An epoch cuts the text into disjoint windows, from a new offset each time."""
        tokens, context, seed = self.splits["train"], self.recipe.context, self.recipe.seed
        windows = max(1, (len(tokens) - 1) // context - 1)
        offset = stream_seed(seed, "offset", index // windows) % (len(tokens) - windows * context)
        start = offset + shuffled_item(seed, index, windows) * context
        return tokens[start : start + context + 1]

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        size = self.recipe.batch_size
        windows = np.stack([self._window(step * size + row) for row in range(size)[rows]])
        tokens = torch.from_numpy(windows.astype(np.int64)).to(device, non_blocking=True)
        return {"input_ids": tokens[:, :-1], "targets": tokens[:, 1:]}

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        tokens = self.splits["test"] if final else self.splits["validation"][: QUICK_VALIDATION_TOKENS + 1]
        return score_text(predict, tokens, self.recipe.context)


def score_text(predict: Predict, tokens: np.ndarray, context: int) -> Metrics:
    """Score every token but the first, in consecutive windows that each start from an empty state."""
    text = torch.from_numpy(tokens.astype(np.int64))
    count = len(text) - 1
    context = min(context, count)
    padding = (0, -count % context)
    inputs = functional.pad(text[:-1], padding).view(-1, context)
    targets = functional.pad(text[1:], padding, value=IGNORED_LABEL).view(-1, context)
    losses, likeliest = predict({"input_ids": inputs, "targets": targets})
    nats = float(losses.double().sum())
    return (
        formulas.perplexity(nats, count)
        | formulas.bits_per_byte(nats, count)
        | formulas.query_accuracy(likeliest.flatten()[:count], text[1:])
    )
