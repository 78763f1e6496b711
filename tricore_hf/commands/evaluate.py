"""Score a trained run."""

from functools import partial

from tricore_hf.commands.common import check_length, format_metrics, load_checkpoint
from tricore_hf.data.text import read_text
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import score_text, text_splits


def run(
    checkpoint: str,
    *,
    text: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    task: dict[str, int] | None = None,
) -> None:
    """Score a run on its held-out data, or on other data.

    Args:
        checkpoint: A run's folder.
        text: A text file to score in full, in place of the run's held-out text.
        context: Tokens in each row of text. By default the training context.
        max_tokens: Score only this many tokens from the start of the text.
        task: Changes to the track's task, as in `--task.gap 48`.
    """
    from accelerate import Accelerator

    from tricore_hf.train.scoring import predict

    recipe = Recipe.from_dict(read_record(checkpoint)["recipe"])
    recipe = recipe.changed(task=recipe.task | (task or {}), context=recipe.context if context is None else context)
    model, _ = load_checkpoint(checkpoint)
    predictor = partial(predict, model, Accelerator())
    if not recipe.is_text:
        if (text, context, max_tokens) != (None, None, None):
            raise ValueError(f"--text, --context and --max_tokens are for text, and this run is on {recipe.track}.")
        source = load_source(recipe)
        check_length(model, source.longest_row)
        print(format_metrics(source.evaluate(predictor, final=True)))
        return
    tokens = (text_splits(recipe)["test"] if text is None else read_text(text))[:max_tokens]
    if len(tokens) < 2 or (max_tokens or 0) < 0:
        raise ValueError("Scoring needs at least two tokens.")
    check_length(model, recipe.context)
    print(format_metrics(score_text(predictor, tokens, recipe.context)))
