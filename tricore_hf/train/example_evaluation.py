"""Scores any causal model on examples of any length, and writes what it answers."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tricore_hf.continuation import Continuation
from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.examples.encoding import Encoder, example_format, ids_of
from tricore_hf.data.examples.options import Columns
from tricore_hf.data.examples.rows import Example
from tricore_hf.data.examples.splits import split_examples
from tricore_hf.data.examples.store import Examples, load_examples
from tricore_hf.devices import pick_device
from tricore_hf.loading import load_tokenizer, load_weights, locate
from tricore_hf.prompts import check_length
from tricore_hf.quantisation import Precision
from tricore_hf.train.evaluation import check_scorable, record_and_recipe
from tricore_hf.train.files import check_output, output_file
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record
from tricore_hf.train.scoring import long_rows_per_call, predict
from tricore_hf.train.sources.base import Batch, Metrics
from tricore_hf.train.sources.exact_match import completion_spans, score_examples
from tricore_hf.train.sources.examples import ExampleSource


def _answer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, encoded: np.ndarray, span: slice) -> str:
    """What greedy decoding writes in the place of a completion. A model that may never stop is cut short."""
    ids = torch.from_numpy(ids_of(encoded[None, : span.start]))
    room = getattr(model.config, "n_positions", 2**62) - span.start
    most = (example_format(tokenizer) and model.generation_config.max_new_tokens) or 2 * (span.stop - span.start) + 16
    settings: dict[str, Any] = {"temperature": 0, "max_new_tokens": max(1, min(most, room))}
    continuation = Continuation(model, (x.long() for x in ids.split(2**16, 1)), 1, **settings)
    (row,) = continuation.run(tokenizer)
    return str(tokenizer.decode(row[continuation.ids.shape[1] :], skip_special_tokens=True))


def score_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    examples: Iterable[Example],
    predictions: IO[str] | None = None,
    count: int | None = None,
) -> Metrics:
    """Exact match on a stream of examples. `predictions` gets a line of JSON for each completion."""

    def predict_if_fits(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        check_length(model, batch["input_ids"].shape[1])
        return predict(model, None, batch)

    def on_scored(example: Example, encoded: np.ndarray, verdicts: list[bool]) -> None:
        bar.update()
        if predictions is None:
            return
        for completion, span, is_right in zip(example.completions, completion_spans(encoded), verdicts, strict=True):
            answer = completion if is_right else _answer(model, tokenizer, encoded, span)
            row = {"row": example.place, "completion": completion, "prediction": answer, "exact_match": is_right}
            predictions.write(json.dumps(row, ensure_ascii=False) + "\n")

    with tqdm(desc="scoring", total=count, unit=" examples", delay=3, leave=False, disable=None) as bar:
        return score_examples(predict_if_fits, Encoder(tokenizer), examples, on_scored, long_rows_per_call(model))


def _read(corpus: Corpus, columns: Columns, recipe: Recipe | None) -> Examples:
    """By the run's columns, unless others are named. Other data need not have those."""
    if not any(columns) and recipe and any(recipe.columns):
        with suppress(ValueError):
            return load_examples(corpus, recipe.columns, keep=False)
    return load_examples(corpus, columns, keep=False)


def _overlap_note(record: Record, recipe: Recipe, scored: Examples) -> str:
    if Path(str(recipe.examples)).is_absolute():  # nothing is downloaded for this
        with suppress(OSError, ValueError):
            training = split_examples(recipe, recipe).training
            if training.digest == record["data"]["training_digest"]:
                seen = int(np.isin(scored.prompts, training.prompts).sum())
                return f"Warning: the run was trained on {seen:,} of these {len(scored):,} prompts." * bool(seen)
    return "The model's training examples are not at hand, so it is not known whether these were held out."


def evaluate_examples(
    name: str,
    examples: str | Corpus | None = None,
    *,
    columns: Columns | None = None,
    output: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    dtype: str = "float32",
    quantize: Precision | None = None,
    report: Callable[[str], None] = print,
) -> Metrics:
    """A model's exact match, the share of the commonest answer, and the loss of the completions.

    Args:
        name: A run, any Transformers folder or a Hub repository.
        examples: What to score. By default the run's held-out examples.
        columns: The columns to read. By default those of training, or else the usual ones.
        output: A JSON Lines file for the predictions.
        overwrite: Whether to replace a file that this command did not write.
        device: Where to run.
        dtype: The precision of the weights, such as bfloat16.
        quantize: The bits to round its large matrices to.
        report: Is told what was read, and whether the run was trained on it.
    """
    chosen, (record, recipe) = pick_device(device), record_and_recipe(locate(name))
    if output is not None:
        check_output(output, "evaluate", overwrite)
    if examples is not None:
        given = _read(Corpus(examples) if isinstance(examples, str) else examples, columns or Columns(), recipe)
    elif recipe is None or recipe.examples is None:
        raise ValueError(f"{name} was not trained on examples, so it has none held out. Name some with --examples.")
    model, tokenizer = load_weights(name, getattr(torch, dtype), quantize).to(chosen), load_tokenizer(name)
    check_scorable(name, model, tokenizer)
    more: Metrics = {}
    if examples is None and recipe is not None:
        source = ExampleSource(recipe, tokenizer)
        source.load()
        if source.splits.held_out.digest != record["data"]["held_out_digest"]:
            raise ValueError("The run's examples have changed, so others would be held out. Name some with --examples.")
        scored, count = iter(source.splits.held_out), len(source.splits.held_out)
        report(f"Scoring {counted(count, 'held-out example')}.")
        more = source.score_in_background(partial(predict, model, None), final=True)
    else:
        scored, count = given.each(), len(given)
        report(given.account.describe("example"))
        if recipe and recipe.examples and (note := _overlap_note(record, recipe, given)):
            report(note)
    with ExitStack() as stack:
        path = None if output is None else stack.enter_context(output_file(output, "evaluate", overwrite))
        file = None if path is None else stack.enter_context(path.open("w", encoding="utf-8", newline="\n"))
        return score_model(model, tokenizer, scored, file, count) | more
