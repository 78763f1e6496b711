"""Score a model."""

import sys
from functools import partial
from typing import Literal

from tricore_hf.commands.printing import format_metrics


def run(
    checkpoint: str,
    *,
    text: str | None = None,
    text_column: str | None = None,
    text_config: str | None = None,
    text_split: str | None = None,
    text_include: str | None = None,
    text_encoding: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    task: dict[str, int] | None = None,
    device: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "float32",
) -> None:
    """Score any causal model on a text, or a run on its held-out data.

    Args:
        checkpoint: A run, any Transformers folder, a Hub name or a shipped checkpoint.
        text: A file, a folder or a Hub dataset to score in full, in place of a run's held-out text.
        text_column: The column of `text` to read. By default as in training.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        text_include: Which of a folder's files to read, as in "*.py,*.md".
        text_encoding: The files' encoding, such as cp1252 or utf-16. By default UTF-8.
        context: Tokens in each window. By default a run's own, and otherwise 1,024 or the model's limit if lower.
        max_tokens: Score only this many tokens from the start of the text.
        task: Changes to the track's task, as in `--task.gap 48`.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
        dtype: The precision of the weights. bfloat16 halves a large model's memory.
    """
    reading = (text_column, text_config, text_split, text_include, text_encoding)
    if text is None and any(reading):
        raise ValueError("--text_column, --text_config, --text_split, --text_include and --text_encoding need --text.")
    from tricore_hf.data.corpus.documents import Corpus
    from tricore_hf.train.evaluation import evaluate_model

    metrics = evaluate_model(
        checkpoint,
        None if text is None else Corpus(text, *reading),
        context=context,
        max_tokens=max_tokens,
        task=task,
        device=device,
        dtype={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(dtype, dtype),
        report=partial(print, file=sys.stderr),
    )
    print(format_metrics(metrics))
