"""Renders a run's model card, from its record alone."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.locations import is_hub_name
from tricore_hf.data.tasks.task import Task
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.data.tokenizers import task_tokenizer
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.card_text import code_span, train_command, without_paths
from tricore_hf.train.presets import options_of
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, steps_taken
from tricore_hf.train.sources.tasks import longest_row

_TEMPLATE = Path(__file__).with_name("card_template.md")
ARCHITECTURE_NAMES = {"tricore": "TriCore", "gpt2": "GPT-2", "mamba2": "Mamba-2", "gated_deltanet": "Gated DeltaNet"}
_READ_ANY_LENGTH = ("tricore", "mamba2", "gated_deltanet")
METRICS = {
    "exact_match": ("Exact match", ".2%"),
    "buried_exact_match": ("Exact match in background text", ".2%"),
    "commonest_answer": ("Share of the commonest answer", ".2%"),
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
_NEW_TOKENS = 100


def architecture_name(record: Record) -> str:
    """A built-in architecture's name, or else the model type or config that the recipe names."""
    architecture = record["recipe"]["model"]["architecture"]
    return ARCHITECTURE_NAMES.get(architecture) or _plain(without_paths(architecture))


def _plain(name: str) -> str:
    """For headings and table cells, without what means something to Markdown or the shell."""
    return re.sub(r"[^\w./-]", "_", name)


def render_card(
    record: Record, baselines: Sequence[Record] = (), has_weights: bool = True, name: str | None = None
) -> ModelCard:
    """A run's card. One that does not come with the weights starts by training them."""
    real = Recipe.from_dict(record["recipe"])
    recipe = Recipe.from_dict(without_paths(record["recipe"]))
    task = recipe.tasks()[-1] if recipe.is_task else None
    subject = name or _plain((recipe.track or ("examples" if recipe.examples else "text")).rpartition(":")[2])
    title, output_dir = f"{architecture_name(record)} on {subject}", f"runs/{subject}"
    columns = {"": ("This model", record["metrics"])}
    named = dict(zip(_baseline_names(baselines), baselines, strict=True))
    for number, (label, baseline) in enumerate(named.items(), 1):
        columns["baseline" + f"_{number}" * (number > 1)] = (label, baseline["metrics"])
    if record["metrics"].get("floor") is not None:
        columns["floor"] = ("Floor", {"accuracy": record["metrics"]["floor"]})
    parent = (record.get("parent") or {}).get("name") or real.init_from
    metadata = ModelCardData(
        model_name=title,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=[_plain(recipe.model.architecture)],
        base_model=_hub_id(parent),
        datasets=[trained_on] if (trained_on := _origin(record, "text")["hub_id"]) else None,
        eval_results=_eval_results(record, recipe, columns),
        weights_digest=record.get("weights_digest"),
    )
    return ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        title=title,
        architecture=architecture_name(record),
        record=record,
        recipe=recipe,
        recipe_yaml=yaml.safe_dump(asdict(recipe), sort_keys=False, allow_unicode=True, width=2**31),
        task=task,
        is_built_in=recipe.track in TRACKS,
        longest_row=longest_row(recipe) if task else (record.get("data") or {}).get("longest_row", recipe.context),
        has_weights=has_weights,
        source="." if has_weights else output_dir,
        train_command=train_command(without_paths(options_of(real)) | {"output_dir": output_dir}),
        example=_task_example(task) if task else _text_example(recipe),
        parent=without_paths(parent),
        baselines=named,
        headings=[label for label, _ in columns.values()],
        score_rows=_score_rows([metrics for _, metrics in columns.values()]),
        data=without_paths(record.get("data")),
        steps_taken=steps_taken,
        counted=counted,
        code=code_span,
        quote=shlex.quote,
        literal=lambda text: json.dumps(text, ensure_ascii=False),
    )


def _baseline_names(baselines: Sequence[Record]) -> list[str]:
    seen, names = Counter[str](), []
    for name in map(architecture_name, baselines):
        seen[name] += 1
        names.append(f"{name} baseline" + f" {seen[name]}" * (seen[name] > 1))
    return names


def _hub_id(location: str | None) -> str | None:
    return location if location and is_hub_name(location) else None


def _origin(record: Record, part: str) -> dict[str, Any]:
    """The Hub id, config and split of `text` or `validation_text`, from the recipe if the record has no account."""
    if account := (record.get("data") or {}).get(part):
        return account
    recipe = record["recipe"]
    location = recipe.get(part) or recipe.get("text") or recipe.get("dataset")
    split = recipe.get("text_split") or "train" if part == "text" else recipe.get("validation_split") or "validation"
    config = recipe.get("text_config") if location == recipe.get("text") else recipe.get("track")
    return {"hub_id": _hub_id(location), "config": config, "split": split}


def _scored_dataset(record: Record, recipe: Recipe) -> dict[str, Any]:
    """What the scores were measured on, in the terms of the Hub's `model-index`."""
    data = record.get("data")
    is_apart = bool(data["validation_text"] if data else recipe.validation_text or recipe.validation_split)
    origin = _origin(record, "validation_text" if is_apart else "text")
    hub_id = origin["hub_id"]
    if recipe.track:
        kind, name, split = "tricore_tracks" if recipe.track in TRACKS else "generated", recipe.track, "test"
    else:
        kind, name, split = "text", str(recipe.validation_text or recipe.text), "validation"
        if recipe.examples:
            kind, name = "examples", recipe.validation_examples or recipe.examples
        if hub_id:
            split = origin["split"] or "train"
    found = {"dataset_type": hub_id or kind, "dataset_name": name, "dataset_split": split}
    if hub_id:
        found |= {"dataset_config": origin["config"], "dataset_revision": origin.get("revision")}
    if hub_id and not (recipe.track or is_apart):
        part = f"the last {100 * recipe.validation_fraction:g}% of what was read"
        found["dataset_name"] = f"{name}, {'held-out rows' if recipe.examples else part}"
    return found


def _eval_results(record: Record, recipe: Recipe, columns: dict[str, tuple[str, Record]]) -> list[EvalResult]:
    dataset = _scored_dataset(record, recipe)
    return [
        EvalResult(
            task_type="text-generation",
            metric_type=f"{whose}_{name}" if whose else name,
            metric_name=f"{label} ({heading})" if whose else label,
            metric_value=round(metrics[name], 6),
            **dataset,
        )
        for name, (label, _) in METRICS.items()
        for whose, (heading, metrics) in columns.items()
        if metrics.get(name) is not None
    ]


def _score_rows(columns: list[Record]) -> list[list[str]]:
    return [
        [label, *("" if column.get(name) is None else format(column[name], style) for column in columns)]
        for name, (label, style) in METRICS.items()
        if columns[0].get(name) is not None
    ]


def _task_example(task: Task) -> dict[str, Any]:
    """A test sample, cut at its first query."""
    samples, tokenizer = task.held_out("test"), task_tokenizer(task)
    ids, targets = samples["input_ids"][0].tolist(), samples["targets"][0].tolist()
    cut = next(i for i, target in enumerate(targets) if target != IGNORED_LABEL)
    return {"prompt": tokenizer.decode(ids[: cut + 1]), "answer": tokenizer.decode([targets[cut]]), "new_tokens": 1}


def _text_example(recipe: Recipe) -> dict[str, Any]:
    """The prompt never comes from the training text, which may be private."""
    if recipe.examples:
        return {"prompt": "Your prompt", "new_tokens": None}
    prompt = "def" if recipe.track else "The"
    room = _NEW_TOKENS if recipe.model.architecture in _READ_ANY_LENGTH else recipe.context - len(prompt)
    return {"prompt": prompt, "new_tokens": max(1, min(room, _NEW_TOKENS))}
