"""Score a trained run."""

from functools import partial

from tricore_hf.commands.printing import format_metrics
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.loading import load_model
from tricore_hf.prompts import check_length
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import read_corpus, score_text, separate_validation, text_splits


def run(
    checkpoint: str,
    *,
    text: str | None = None,
    text_column: str | None = None,
    text_config: str | None = None,
    text_split: str | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    task: dict[str, int] | None = None,
    device: str | None = None,
) -> None:
    """Score a run on its held-out data, or on other data.

    Args:
        checkpoint: A run's folder.
        text: A file, a folder or a Hub dataset to score in full, in place of the run's held-out text.
        text_column: The column of `text` to read. By default as in training.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        context: Tokens in each row of text. By default the training context.
        max_tokens: Score only this many tokens from the start of the text.
        task: Changes to the track's task, as in `--task.gap 48`.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    from accelerate import Accelerator

    from tricore_hf.train.scoring import predict

    if text is None and (text_column or text_config or text_split):
        raise ValueError("--text_column, --text_config and --text_split go with --text.")
    if max_tokens is not None and max_tokens < 2:
        raise ValueError("Scoring needs at least two tokens.")
    record = read_record(checkpoint)
    recipe = Recipe.from_dict(record["recipe"])
    if not recipe.is_text and (text, context, max_tokens) != (None, None, None):
        raise ValueError(f"--text, --context and --max_tokens are for text, and this run is on {recipe.track}.")
    recipe = recipe.changed(task=recipe.task | (task or {}), context=recipe.context if context is None else context)
    model, tokenizer = load_model(checkpoint, device)
    predictor = partial(predict, model, Accelerator(cpu=model.device.type == "cpu"))
    if not recipe.is_text:
        source = load_source(recipe.changed(dataset=None) if task else recipe)
        if source.tokenizer.get_vocab() != tokenizer.get_vocab():
            raise ValueError("These --task options change the vocabulary, so the model's ids would mean other words.")
        check_length(model, source.longest_row)
        print(format_metrics(source.evaluate(predictor, final=True)))
        return
    check_length(model, recipe.context)
    if text is None:
        tokens = (separate_validation(recipe, tokenizer) or text_splits(recipe, tokenizer)["test"])[:max_tokens]
        if tokens.fingerprint not in record["data_fingerprint"]:
            raise ValueError(
                "The run's data has changed, so its end is no longer held out. Name other data with --text."
            )
    else:
        corpus = Corpus(text, text_column or recipe.text_column, text_config, text_split)
        tokens = read_corpus(corpus, tokenizer, max_tokens)
    if len(tokens) < 2:
        raise ValueError(f"{text or recipe.text} is too short: scoring needs at least two tokens.")
    print(format_metrics(score_text(predictor, tokens, recipe)))
