"""Training and scoring on text."""

from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.encoding import byte_tokens
from tricore_hf.data.corpus.splits import corpora, learned_tokenizer, split_text
from tricore_hf.data.corpus.tokens import Tokens, store_tokens
from tricore_hf.data.source_code import python_source
from tricore_hf.data.tasks.task import stream_seed
from tricore_hf.data.tokenizers import text_tokenizer, tokenizer_kind, vocabulary_size
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Batch, Metrics, Predict, Source, on_device, shuffled_item
from tricore_hf.train.sources.windows import as_batch, resets_state, score_windows

_LEAST_HELD_OUT = 32  # tokens


def _source_code_bytes(recipe: Recipe) -> dict[str, np.ndarray]:
    if recipe.dataset is None:
        return python_source()
    from datasets import load_dataset

    dataset = load_dataset(recipe.dataset, recipe.track).with_format("numpy")
    return {name: split[:]["input_ids"].flatten().astype(np.uint8) for name, split in dataset.items()}


def source_code_splits(recipe: Recipe) -> dict[str, Tokens]:
    splits = {name: store_tokens([byte_tokens(x)]) for name, x in _source_code_bytes(recipe).items()}
    return splits | {"test": splits["test"][: recipe.validation_max_tokens]}


class TextSource(Source):
    """Windows of packed documents. No window reaches into the held-out part."""

    quick_validation_tokens = 32768

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.row_length = self.longest_row = recipe.context
        self.generation_defaults = {"max_new_tokens": 400, "do_sample": True, "temperature": 0.8}
        self._description = ""

    @cached_property
    def _corpora(self) -> tuple[Corpus, Corpus | None]:
        return corpora(self.recipe)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        if self.recipe.train_tokenizer:
            return learned_tokenizer(self.recipe, *self._corpora)
        return text_tokenizer(self.recipe.tokenizer)

    @property
    def vocab_size(self) -> int:
        """Until a tokenizer is learned, this is the size that was asked for, which a short text may not fill."""
        if self.recipe.train_tokenizer and "tokenizer" not in vars(self):
            return self.recipe.train_tokenizer
        return vocabulary_size(self.tokenizer)

    def describe(self) -> str:
        return self._description

    def load(self) -> None:
        recipe = self.recipe
        self.splits = source_code_splits(recipe) if recipe.text is None else self._read_text()
        self.fingerprint = repr([len(self.tokenizer), *(x.fingerprint for x in self.splits.values())])
        self.training_tokens = len(self.splits["train"])
        origin, held_out = recipe.text or recipe.track, len(self.splits["validation"])
        if held_out < (least := min(_LEAST_HELD_OUT, recipe.context + 1)):
            raise ValueError(
                f"{recipe.validation_text or origin} is too short: it gives {held_out} held-out tokens, and scoring "
                f"needs {least}. Use more text, a larger --validation_fraction or higher token limits."
            )
        if recipe.context < self.training_tokens <= recipe.context * recipe.carry_windows:
            raise ValueError(
                f"{origin} is too short: it gives {self.training_tokens} tokens to train on, which must be more than "
                f"{recipe.carry_windows} windows of {recipe.context}. Use more text, or a lower --carry_windows."
            )
        if self.training_tokens <= recipe.context:
            raise ValueError(
                f"{origin} is too short: it gives {self.training_tokens} tokens to train on, which must be more than "
                f"the context of {recipe.context}. Use more text, or --context {max(1, self.training_tokens // 2)}."
            )

    def _read_text(self) -> dict[str, Tokens]:
        """A user's text has one held-out part, which serves for validation and as the test."""
        splits, asked = split_text(self.recipe, *self._corpora, self.tokenizer), self.recipe.train_tokenizer
        kind = tokenizer_kind(self.tokenizer, asked)
        self.account = splits.account() | {"tokenizer": {"kind": kind, "ids": self.vocab_size}}
        self._description = splits.describe()
        if asked:
            shortfall = f", which has too few different words for {asked:,}" if self.vocab_size < asked else ""
            self._description += f"\nLearned a tokenizer of {self.vocab_size:,} ids from the training part{shortfall}."
        return {"train": splits.training, "validation": splits.held_out, "test": splits.held_out}

    def _window(self, index: int, part: int) -> np.ndarray:
        """An epoch cuts the text into disjoint stretches of `carry_windows` windows, from a new offset each time."""
        tokens, context, seed = self.splits["train"], self.recipe.context, self.recipe.seed
        length = context * self.recipe.carry_windows
        stretches = max(1, (len(tokens) - 1) // length - 1)
        offset = stream_seed(seed, "offset", index // stretches) % (len(tokens) - stretches * length)
        start = offset + shuffled_item(seed, index, stretches) * length + part * context
        return tokens[start : start + context + 1].read()

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        size, carried = self.recipe.batch_size, self.recipe.carry_windows
        # The rows begin their stretches at different steps, so that every step is alike.
        places = {row: divmod(step + row * carried // size, carried) for row in range(size)[rows]}
        windows = np.stack([self._window(turn * size + row, part) for row, (turn, part) in places.items()])
        batch = as_batch(windows, carried > 1 or resets_state(self.recipe.model.architecture, self.splits["train"]))
        if carried > 1:
            goes_on = np.array([part > 0 for _, part in places.values()]) & ~windows["starts"][:, 0]
            batch["position_ids"][:, 0] = torch.from_numpy(goes_on)  # only a 0 resets the state
        return on_device(batch, device)

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        tokens = self.splits["test"] if final else self.splits["validation"][: self.quick_validation_tokens + 1]
        return score_text(predict, tokens, self.recipe)


def score_text(predict: Predict, tokens: Tokens, recipe: Recipe) -> Metrics:
    """Score every token but the first, in the recipe's windows."""
    return score_windows(predict, tokens, recipe.context, recipe.model.architecture)
