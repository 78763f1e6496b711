"""Score a model."""

import sys
from functools import partial
from typing import Any, Literal

from tricore_hf.commands.printing import format_metrics
from tricore_hf.data.examples.options import Columns


def run(
    checkpoint: str,
    *,
    text: str | None = None,
    examples: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    messages_column: str | None = None,
    output: str | None = None,
    overwrite: bool = False,
    text_column: str | None = None,
    text_config: str | None = None,
    text_split: str | None = None,
    text_include: str | None = None,
    text_encoding: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    task: dict[str, int] | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    device: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "float32",
) -> None:
    """Score any causal model on a text or on examples, or a run on its held-out data.

    Args:
        checkpoint: A run, any Transformers folder or a Hub repository.
        text: A file, a folder or a Hub dataset to score in full, in place of a run's held-out text.
        examples: Rows of `prompt` and `completion`, or of `messages`, to score by exact match. They may be of any
            length, and the options for a text's config, split, files and encoding apply to them too.
        prompt_column: The prompt's column. Several, as in `input,question`, are joined by newlines.
        completion_column: The completion's column.
        messages_column: The column of conversations.
        output: A JSON Lines file for the model's answers to the examples.
        overwrite: Whether to replace a file that this command did not write.
        text_column: The column of `text` to read. By default as in training.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        text_include: Which of a folder's files to read, as in "*.py,*.md".
        text_encoding: The files' encoding, such as cp1252 or utf-16. By default UTF-8.
        context: Tokens in each window. By default a run's own, and otherwise 1,024 or the model's limit if lower.
        max_tokens: Score only this many tokens from the start of the text.
        task: Changes to the track's task, as in `--task.gap 48`.
        quantize: Round the large matrices to this many bits first.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
        dtype: The precision of the weights. bfloat16 halves a large model's memory.
    """
    reading = (text_column, text_config, text_split, text_include, text_encoding)
    columns, for_text = Columns(prompt_column, completion_column, messages_column), (text, context, max_tokens, task)
    columns.check()
    if text is None and examples is None and any(reading):
        raise ValueError("--text_column, --text_config, --text_split, --text_include and --text_encoding need --text.")
    if examples is None and any(columns):
        raise ValueError("--prompt_column, --completion_column and --messages_column need --examples.")
    is_for_text = any(x is not None for x in (*for_text, text_column))
    if is_for_text and (examples is not None or output is not None):
        raise ValueError(
            "--examples and --output do not go with --text, --text_column, --context, --max_tokens or --task."
        )
    from tricore_hf.data.corpus.documents import Corpus
    from tricore_hf.loading import locate
    from tricore_hf.train.evaluation import evaluate_model, record_and_recipe
    from tricore_hf.train.example_evaluation import evaluate_examples

    precision = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(dtype, dtype)
    shared: dict[str, Any] = {"device": device, "dtype": precision, "quantize": quantize}
    shared["report"] = partial(print, file=sys.stderr)
    location = examples if text is None else text
    corpus = None if location is None else Corpus(location, *reading)
    _, recipe = record_and_recipe(locate(checkpoint))
    if examples is not None or output is not None or (recipe and recipe.examples and not is_for_text):
        metrics = evaluate_examples(checkpoint, corpus, columns=columns, output=output, overwrite=overwrite, **shared)
    else:
        metrics = evaluate_model(checkpoint, corpus, context=context, max_tokens=max_tokens, task=task, **shared)
    print(format_metrics(metrics))
