"""Scores any causal model on any text, and a run on its own held-out data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel, PreTrainedTokenizerFast

from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.splits import corpora, cut_off_end
from tricore_hf.data.corpus.tokens import Tokens, read_corpus
from tricore_hf.data.tokenizers import leading_tokens
from tricore_hf.devices import pick_device
from tricore_hf.loading import load_tokenizer, load_weights, locate
from tricore_hf.prompts import check_length
from tricore_hf.quantisation import Precision
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import RECORD_NAME, Record, read_record
from tricore_hf.train.scoring import predict
from tricore_hf.train.seen_text import fingerprints, overlap_note
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.base import Metrics
from tricore_hf.train.sources.text import source_code_splits
from tricore_hf.train.sources.windows import score_windows

DEFAULT_CONTEXT = 1024


def _own_held_out(record: Record, recipe: Recipe, tokenizer: PreTrainedTokenizerFast) -> Tokens:
    if recipe.text is None:
        tokens = source_code_splits(recipe)["test"]
    else:
        text, other = corpora(recipe)
        tokens = read_corpus(
            other or text, tokenizer, recipe.validation_max_tokens if other else recipe.text_max_tokens
        )
        if other is None:
            tokens = cut_off_end(tokens, recipe)[1][: recipe.validation_max_tokens]
    if tokens.fingerprint not in fingerprints(record):
        raise ValueError("The run's data has changed, so its end is no longer held out. Name other data with --text.")
    return tokens


def record_and_recipe(folder: str) -> tuple[Record, Recipe | None]:
    """Those of a run. Any other model has an empty record."""
    record = read_record(folder) if Path(folder, RECORD_NAME).exists() else {}
    return record, Recipe.from_dict(record["recipe"]) if record else None


def _context(model: PreTrainedModel, recipe: Recipe | None, asked: int | None, prefix: list[int]) -> int:
    limit = None if recipe else getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = limit if limit and limit > 0 else None
    context = asked or (recipe.context if recipe else min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT))
    check_length(model, context)
    if limit and context > limit:
        raise ValueError(f"This model reads at most {limit} tokens. Give a --context of no more than that.")
    if context < len(prefix):
        raise ValueError(f"This tokenizer starts each text with {len(prefix)} tokens. Give a longer --context.")
    return context


def _score_task(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, task: Mapping[str, int] | None) -> Metrics:
    source = load_source(recipe.changed(task=recipe.task | dict(task), dataset=None) if task else recipe)
    if source.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ValueError("These --task options change the vocabulary, so the model's ids would mean other words.")
    check_length(model, source.longest_row)
    return source.evaluate(partial(predict, model, None), final=True)


def _check_request(
    recipe: Recipe | None, text: Corpus | None, context: int | None, max_tokens: int | None, has_task: bool
) -> None:
    if max_tokens is not None and max_tokens < 2:
        raise ValueError("Scoring needs at least two tokens.")
    if context is not None and context < 1:
        raise ValueError(f"--context must be at least 1, got {context}.")
    if recipe and not recipe.is_text and (text, context, max_tokens) != (None, None, None):
        raise ValueError(f"--text, --context and --max_tokens are for text, and this run is on {recipe.track}.")
    if has_task and (recipe is None or recipe.is_text):
        raise ValueError("--task changes a track's task, and text has none.")


def check_scorable(name: str, model: PreTrainedModel, tokenizer: Any) -> None:
    if type(model.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", False):
        raise ValueError(f"{name} is a masked language model, which would see what it predicts. Name a causal model.")
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise ValueError(f"The tokenizer of {name} is written in Python, and does not say what each token covers.")


def _read(text: Corpus, recipe: Recipe | None, tokenizer: PreTrainedTokenizerFast, limit: int | None) -> Tokens:
    """By the run's column, unless another is named. Other data need not have that column."""
    if text.column is None and recipe and recipe.text_column:
        with suppress(ValueError):
            return read_corpus(replace(text, column=recipe.text_column), tokenizer, limit)
    return read_corpus(text, tokenizer, limit)


def evaluate_model(
    name: str,
    text: str | Corpus | None = None,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    task: Mapping[str, int] | None = None,
    device: str | None = None,
    dtype: str = "float32",
    quantize: Precision | None = None,
    report: Callable[[str], None] = print,
) -> Metrics:
    """A model's scores: on text, its loss, perplexity, bits per byte and accuracy.

    Args:
        name: A run, any Transformers folder or a Hub repository.
        text: What to score. By default the run's held-out data.
        context: Tokens in each window. By default a run's own, and otherwise 1,024 or the model's limit if lower.
        max_tokens: Score only this many tokens from the start of the text.
        task: Changes to a track's task.
        device: Where to run.
        dtype: The precision of the weights, such as bfloat16.
        quantize: The bits to round its large matrices to.
        report: Is told what was read, and whether a run was trained on it.
    """
    (record, recipe), chosen = record_and_recipe(locate(name)), pick_device(device)
    if recipe and recipe.examples:
        if text is None:
            raise ValueError(f"{name} was trained on examples, and has no held-out text. Name some with --text.")
        record, recipe = {}, None
    corpus = Corpus(text) if isinstance(text, str) else text
    _check_request(recipe, corpus, context, max_tokens, bool(task))
    if corpus is not None:
        _ = corpus.listing  # a mistyped path is found before a large model is loaded
    model, tokenizer = load_weights(name, getattr(torch, dtype), quantize).to(chosen), load_tokenizer(name)
    if recipe and not recipe.is_text:
        return _score_task(model, tokenizer, recipe, task)
    check_scorable(name, model, tokenizer)
    prefix = leading_tokens(tokenizer)
    context = _context(model, recipe, context, prefix)
    if corpus is not None:
        tokens = _read(corpus, recipe, tokenizer, max_tokens)
    elif recipe is not None:
        tokens = _own_held_out(record, recipe, tokenizer)[:max_tokens]
    else:
        raise ValueError(f"{name} has no {RECORD_NAME}, and so no held-out data of its own. Name some with --text.")
    if len(tokens) < 2:
        raise ValueError(f"{tokens.account.location} is too short: scoring needs at least two tokens.")
    if tokens.account.location:
        report(tokens.account.describe())
    if corpus and recipe and (note := overlap_note(record, tokenizer, tokens)):
        report(note)
    report(f"Scoring {counted(len(tokens), 'token' if corpus else 'held-out token')} in windows of {context:,}.")
    return score_windows(
        partial(predict, model, None),
        tokens,
        context,
        model.config.model_type,
        prefix,
    )
