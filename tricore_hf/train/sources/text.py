"""Training and scoring on text."""

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.documents import Corpus, is_hub_name, overlap
from tricore_hf.data.encoding import byte_tokens, encode_documents
from tricore_hf.data.tasks.task import stream_seed
from tricore_hf.data.text import python_source
from tricore_hf.data.tokenizers import text_tokenizer
from tricore_hf.data.tokens import Tokens, store_tokens
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.metrics import formulas
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Batch, Metrics, Predict, Source, shuffled_item

_TOKENS_PER_READ = 2**18  # in scoring


def read_corpus(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, limit: int | None) -> Tokens:
    return store_tokens(encode_documents(corpus.documents(), tokenizer), limit)


def separate_validation(recipe: Recipe, tokenizer: PreTrainedTokenizerFast) -> Tokens | None:
    """The held-out tokens, if the recipe names a source or a split for them."""
    if not (recipe.validation_text or recipe.validation_split):
        return None
    location = str(recipe.validation_text or recipe.text)
    if not recipe.validation_split and overlap(location, str(recipe.text)):
        raise ValueError(f"The validation text {location} overlaps the training text {recipe.text}. Keep them apart.")
    config = recipe.text_config if location == recipe.text else None
    split = recipe.validation_split or ("validation" if config or is_hub_name(location) else None)
    return read_corpus(Corpus(location, recipe.text_column, config, split), tokenizer, recipe.validation_max_tokens)


def _source_code_splits(recipe: Recipe) -> dict[str, np.ndarray]:
    if recipe.dataset is None:
        return python_source()
    from datasets import load_dataset

    dataset = load_dataset(recipe.dataset, recipe.track).with_format("numpy")
    return {name: split[:]["input_ids"].flatten().astype(np.uint8) for name, split in dataset.items()}


def text_splits(recipe: Recipe, tokenizer: PreTrainedTokenizerFast) -> dict[str, Tokens]:
    """The train, validation and test tokens. A user's text has one held-out part, which serves as both."""
    limit = recipe.validation_max_tokens
    if recipe.text is None:
        splits = {name: store_tokens([byte_tokens(x)]) for name, x in _source_code_splits(recipe).items()}
        return splits | {"test": splits["test"][:limit]}
    held_out = separate_validation(recipe, tokenizer)  # first, since it is the quicker to find a fault in
    # Read as plain files, a dataset's folder would give its held-out split to training too.
    split = recipe.text_split or ("train" if recipe.validation_split and not recipe.validation_text else None)
    corpus = Corpus(recipe.text, recipe.text_column, recipe.text_config, split)
    tokens = read_corpus(corpus, tokenizer, recipe.text_max_tokens)
    if held_out is None:
        cut = int(len(tokens) * (1 - recipe.validation_fraction))
        tokens, held_out = tokens[:cut], tokens[cut:][:limit]
    return {"train": tokens, "validation": held_out, "test": held_out}


def _resets_state(recipe: Recipe, tokens: Tokens) -> bool:
    """The baselines read on across documents. GPT-2 has no mask for them, so new positions would only mislead it."""
    return tokens.is_packed and recipe.model.architecture == "tricore"


def _as_batch(windows: np.ndarray, resets_state: bool) -> Batch:
    """A batch from windows [rows, context + 1] of tokens."""
    ids = windows["id"].astype(np.int64)
    arrays = {"input_ids": ids[:, :-1], "targets": ids[:, 1:].copy()}
    if resets_state:
        places = np.arange(windows.shape[1] - 1)
        arrays["position_ids"] = places - np.maximum.accumulate(places * windows["starts"][:, :-1], axis=1)
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


class TextSource(Source):
    """Windows of packed documents. No window reaches into the held-out part."""

    quick_validation_tokens = 32768

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = text_tokenizer(recipe.tokenizer)
        self.row_length = self.longest_row = recipe.context
        self.generation_defaults = {"max_new_tokens": 400, "do_sample": True, "temperature": 0.8}

    def load(self) -> None:
        recipe = self.recipe
        self.splits = text_splits(recipe, self.tokenizer)
        self.fingerprint = repr([len(self.tokenizer), *(x.fingerprint for x in self.splits.values())])
        self.training_tokens = len(self.splits["train"])
        origin = recipe.text or recipe.track
        for split, name in (("train", origin), ("validation", recipe.validation_text or origin)):
            if len(self.splits[split]) <= recipe.context:
                raise ValueError(
                    f"{name} is too short: it gives the {split} split {len(self.splits[split])} tokens, which must be "
                    f"more than the context of {recipe.context}. Use more text, higher token limits or a smaller "
                    "--context."
                )

    def _window(self, index: int) -> np.ndarray:
        """An epoch cuts the text into disjoint windows, from a new offset each time."""
        tokens, context, seed = self.splits["train"], self.recipe.context, self.recipe.seed
        windows = max(1, (len(tokens) - 1) // context - 1)
        offset = stream_seed(seed, "offset", index // windows) % (len(tokens) - windows * context)
        start = offset + shuffled_item(seed, index, windows) * context
        return tokens[start : start + context + 1].read()

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        size = self.recipe.batch_size
        windows = np.stack([self._window(step * size + row) for row in range(size)[rows]])
        batch = _as_batch(windows, _resets_state(self.recipe, self.splits["train"]))
        return {name: x.to(device, non_blocking=True) for name, x in batch.items()}

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        tokens = self.splits["test"] if final else self.splits["validation"][: self.quick_validation_tokens + 1]
        return score_text(predict, tokens, self.recipe)


def score_text(predict: Predict, tokens: Tokens, recipe: Recipe) -> Metrics:
    """Score every token but the first, in consecutive windows that each start from an empty state."""
    count = len(tokens) - 1
    context = min(recipe.context, count)
    per_read = max(1, _TOKENS_PER_READ // context) * context
    nats, correct, text_bytes = 0.0, 0, 0
    for start in range(0, count, per_read):
        part = tokens[start : start + per_read + 1].read()
        scored = len(part) - 1
        padded = np.concatenate([part, np.zeros(-scored % context, part.dtype)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, context + 1)[::context]
        batch = _as_batch(windows, _resets_state(recipe, tokens))
        batch["targets"].view(-1)[scored:] = IGNORED_LABEL
        losses, likeliest = predict(batch)
        nats += float(losses.double().sum())
        correct += int((likeliest == batch["targets"]).sum())
        text_bytes += int(part["bytes"][1:].sum())
    return formulas.perplexity(nats, count) | formulas.bits_per_byte(nats, text_bytes) | {"accuracy": correct / count}
