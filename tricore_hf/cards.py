"""Model cards, made from run records alone."""

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from tricore_hf.data.tasks.task import Task
from tricore_hf.data.tasks.tracks import get_task
from tricore_hf.data.tokenizers import task_tokenizer
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.publishing_tricore import CARD_NAME
from tricore_hf.train.presets import options_of
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record
from tricore_hf.train.sources.tasks import longest_row

_TEMPLATE = Path(__file__).with_name("card_template.md")
ARCHITECTURE_NAMES = {"tricore": "TriCore", "gpt2": "GPT-2", "mamba2": "Mamba-2", "gated_deltanet": "Gated DeltaNet"}
_METRICS = {
    "accuracy": ("Accuracy", ".2%"),
    "stretched_accuracy": ("Accuracy at 4× the gap", ".2%"),
    "mean_accuracy": ("Mean accuracy over the benchmark's shapes", ".2%"),
    "static_accuracy": ("Accuracy on static variables", ".2%"),
    "hot_accuracy": ("Accuracy on overwritten variables", ".2%"),
    "stale_confusion": ("Stale answers on overwritten variables", ".2%"),
    "loss": ("Loss in nats per token", ".4f"),
    "perplexity": ("Perplexity", ".2f"),
    "bits_per_byte": ("Bits per byte", ".4f"),
}
# How the names of the recipe's fields start that choose the data.
_TRACK_DATA = ("track", "dataset")
_TEXT_DATA = (*_TRACK_DATA, "text", "validation", "tokenizer", "context")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NEW_TOKENS = 100


def write_model_card(record: Record, folder: Path) -> None:
    """Write README.md beside a saved model."""
    model_card(record).save(folder / CARD_NAME)


def model_card(
    record: Record, baseline: Record | None = None, has_weights: bool = True, name: str | None = None
) -> ModelCard:
    """A run's card. One that does not come with the weights starts by training them."""
    if baseline is not None:
        _check_comparable(record, baseline)
    recipe = Recipe.from_dict(without_paths(record["recipe"]))
    task = None if recipe.is_text else get_task(str(recipe.track), recipe.task)
    architecture, subject = _architecture(record), name or recipe.track or "text"
    title = f"{architecture} on {subject}"

    scores = {"": record["metrics"]}
    if baseline is not None:
        scores["baseline"] = baseline["metrics"]
    if "floor" in record["metrics"]:
        scores["floor"] = {"accuracy": record["metrics"]["floor"]}
    metadata = ModelCardData(
        model_name=title,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=[recipe.model.architecture],
        eval_results=_eval_results(recipe, scores),
    )
    output_dir = f"runs/{subject}"
    return ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        title=title,
        architecture=architecture,
        record=record,
        recipe=recipe,
        recipe_yaml=yaml.safe_dump(asdict(recipe), sort_keys=False, allow_unicode=True, width=2**31),
        task=task,
        longest_row=recipe.context if task is None else longest_row(recipe),
        has_weights=has_weights,
        source="." if has_weights else output_dir,
        train_command=_train_command(recipe, output_dir),
        example=_text_example(recipe) if task is None else _program_example(task),
        baseline=baseline,
        baseline_name=baseline and _architecture(baseline),
        score_rows=_score_rows(scores),
        code=code_span,
        quote=shlex.quote,
    )


def _architecture(record: Record) -> str:
    return ARCHITECTURE_NAMES[record["recipe"]["model"]["architecture"]]


def _scored_on(record: Record) -> dict[str, Any]:
    recipe = Recipe.from_dict(record["recipe"])
    starts = _TEXT_DATA if recipe.is_text else _TRACK_DATA
    data = {name: value for name, value in asdict(recipe).items() if name.startswith(starts)}
    return data if recipe.is_text else data | {"task": get_task(str(recipe.track), recipe.task)}


def _check_comparable(record: Record, baseline: Record) -> None:
    if _architecture(baseline) == "TriCore":
        raise ValueError("The baseline is a TriCore run. Train one with --model.architecture gpt2.")
    ours, theirs = _scored_on(record), _scored_on(baseline)
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise ValueError(f"The baseline ran on other data: its {name} is {theirs.get(name)}, not {value}.")
    if baseline.get("data_fingerprint", "") != record.get("data_fingerprint", ""):
        raise ValueError("The baseline ran on other data: it changed between the two runs.")


def without_paths(value: Any) -> Any:
    """Of a path only its last part is kept, on one line. Names on the Hub stay whole."""
    if isinstance(value, dict):
        return {name: without_paths(x) for name, x in value.items()}
    if isinstance(value, list):
        return [without_paths(x) for x in value]
    if not isinstance(value, str) or _HUB_NAME.fullmatch(value):
        return value
    return "".join(x if x.isprintable() else "?" for x in PureWindowsPath(value).name)  # splits at / and at \


def code_span(text: str) -> str:
    """Markdown that shows any one line as it is."""
    if "`" not in text:
        return f"`{text}`"
    fence = max(re.findall("`+", text)) + "`"
    return f"{fence} {text} {fence}"


def _train_command(recipe: Recipe, output_dir: str) -> str:
    """The options in which the recipe differs from the command's defaults."""

    changes = options_of(recipe)
    words = [f"--{name}={shlex.quote(x if isinstance(x, str) else json.dumps(x))}" for name, x in changes.items()]
    return " ".join(["tricore train", *words, f"--output_dir={output_dir}"])


def _program_example(task: Task) -> dict[str, Any]:
    """A test program, cut at its first query."""
    samples, tokenizer = task.held_out("test"), task_tokenizer(task)
    ids, targets = samples["input_ids"][0].tolist(), samples["targets"][0].tolist()
    cut = next(i for i, target in enumerate(targets) if target != IGNORED_LABEL)
    return {"prompt": tokenizer.decode(ids[: cut + 1]), "answer": tokenizer.decode([targets[cut]]), "new_tokens": 1}


def _text_example(recipe: Recipe) -> dict[str, Any]:
    """The prompt never comes from the training text, which may be private."""
    prompt = "def" if recipe.track else "The"
    room = recipe.context - len(prompt) if recipe.model.architecture == "gpt2" else _NEW_TOKENS
    return {"prompt": prompt, "new_tokens": max(1, min(room, _NEW_TOKENS))}


def _score_rows(scores: dict[str, dict[str, Any]]) -> list[list[str]]:
    return [
        [label, *("" if column.get(name) is None else format(column[name], style) for column in scores.values())]
        for name, (label, style) in _METRICS.items()
        if scores[""].get(name) is not None
    ]


def _eval_results(recipe: Recipe, scores: dict[str, dict[str, Any]]) -> list[EvalResult]:
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type="tricore_tracks" if recipe.track else "text",
            dataset_name=recipe.track or str(recipe.text),
            dataset_split="test" if recipe.track else "validation",
            metric_type=f"{whose}_{name}" if whose else name,
            metric_name=f"{label} ({whose})" if whose else label,
            metric_value=round(metrics[name], 6),
        )
        for name, (label, _) in _METRICS.items()
        for whose, metrics in scores.items()
        if metrics.get(name) is not None
    ]
