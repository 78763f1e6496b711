"""Model cards that show baselines, which must have been scored on the same data as the run."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from huggingface_hub import ModelCard

from tricore_hf.train.card import render_card
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record

# How the names of the recipe's fields start that choose the data.
_TRACK_DATA = ("track", "dataset")
_TEXT_DATA: tuple[str, ...] = (*_TRACK_DATA, "text", "validation", "context", "tokenizer", "train_tokenizer")
_TEXT_DATA += ("examples", "background")


def model_card(
    record: Record, baseline: Record | Sequence[Record] | None = None, has_weights: bool = True, name: str | None = None
) -> ModelCard:
    """A run's card, with a column for each baseline. One that comes without weights starts by training them."""
    baselines = [baseline] if isinstance(baseline, dict) else list(baseline or ())
    for each in baselines:
        _check_comparable(record, each)
    return render_card(record, baselines, has_weights, name)


def _scored_on(record: Record) -> dict[str, Any]:
    recipe = Recipe.from_dict(record["recipe"])
    starts = _TRACK_DATA if recipe.is_task else _TEXT_DATA
    data = {name: value for name, value in asdict(recipe).items() if name.startswith(starts)}
    return data | {"task": recipe.tasks()[-1]} if recipe.is_task else data


def _check_comparable(record: Record, baseline: Record) -> None:
    if baseline["recipe"]["model"]["architecture"] == "tricore":
        raise ValueError("The baseline is a TriCore run. Train one with --model.architecture gpt2.")
    ours, theirs = _scored_on(record), _scored_on(baseline)
    if record["recipe"].get("init_from"):  # the tokenizer is the parent's, and the fingerprint covers its tokens
        ours.pop("tokenizer", None)
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise ValueError(f"The baseline ran on other data: its {name} is {theirs.get(name)}, not {value}.")
    if baseline.get("data_fingerprint", "") != record.get("data_fingerprint", ""):
        raise ValueError("The baseline ran on other data: it changed between the two runs.")
