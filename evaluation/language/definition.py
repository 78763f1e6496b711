"""What the language study compares: its settings, and the arms that run in each."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, cast

import torch

from evaluation.comparison import Arm, Study, Sweep
from evaluation.records import Row
from tricore_hf.train.card import ARCHITECTURE_NAMES
from tricore_hf.train.loop import Training
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.models import count_parameters
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import TextSource, score_text

Size = Literal["cpu", "full"]
Precision = Literal["no", "bf16"]
PEERS = ("gpt2", "mamba2", "gated_deltanet")
# Each has a label and its changes to TriCore's model.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "hops": ("two extra hops", {"max_loops": 2}),
    "reference_block": ("no lookback or gated MLP", {"lookback": False, "gated_mlp": False}),
    "no_lookback": ("no lookback", {"lookback": False}),
    "plain_mlp": ("no gated MLP", {"gated_mlp": False}),
    "half": ("half the steps", {}),
    "plain_init": (
        "untied, plain initialisation",
        {"text_init": False, "tie_word_embeddings": False, "gate_gain": 8.0},
    ),
    "adamw": ("AdamW alone", {}),
}
CONTEXT_FACTORS = (1, 2, 4, 8, 16, 32)
LONGEST_WINDOWS = 16  # how many windows of the longest context each length's tokens would fill
TUNING_TOKENS = 65536


@dataclass(frozen=True)
class Setting:
    recipe: str
    variants: tuple[str, ...]
    changes: dict[str, Any] = field(default_factory=dict)
    sweep: tuple[float, float, float] = (0.25, 0.003, 3.0)  # its share of the steps, its centre and its factor
    reports_best_step: bool = False  # as nanoGPT does where a run overfits


_BOOKS = ("hops", "reference_block", "no_lookback", "plain_mlp", "half")
_NANOGPT_CPU = Setting("text_cpu", ("hops", "reference_block", "plain_init", "adamw"), sweep=(0.25, 0.006, 2.0))
_NANOGPT_GPU_MODEL = {"hidden_size": 384, "num_hidden_layers": 5, "num_heads": 6, "dropout": 0.2}
_NANOGPT_GPU = {"model": _NANOGPT_GPU_MODEL, "context": 256, "batch_size": 64}
# The slowest arm takes up to 20 minutes on one core.
_CPU_BUDGET = {"context": 256, "batch_size": 8, "steps": 2560, "validation_max_tokens": 2**19}
SETTINGS: dict[str, dict[Size, Setting]] = {
    "nanogpt_cpu": {"full": _NANOGPT_CPU, "cpu": _NANOGPT_CPU},
    "nanogpt_gpu": {
        "full": Setting("text_gpu", ("hops",), _NANOGPT_GPU, reports_best_step=True),
        "cpu": Setting("text_cpu", ("hops",), {"model": {"dropout": 0.1}} | _CPU_BUDGET, (0.125, 0.009, 3.0)),
    },
    # Short sweeps favour rates that are too high for the whole run, so the books get a longer and finer one.
    "books": {
        "full": Setting("text_gpu", _BOOKS, sweep=(0.5, 0.003, 2.0)),
        "cpu": Setting("text_cpu", _BOOKS, _CPU_BUDGET, (0.5, 0.006, 2.0)),
    },
}


def tricore_recipe(setting: str, size: Size, text: str, validation_text: str | None, precision: Precision) -> Recipe:
    chosen = SETTINGS[setting][size]
    recipe = load_recipe(chosen.recipe, text=text).changed(**chosen.changes)
    return recipe.changed(validation_text=validation_text, mixed_precision=precision, optimizer="muon", evaluations=10)


def describe_corpus(setting: str, size: Size, text: str, validation_text: str | None, precision: Precision) -> Row:
    """The part of a setup by which records of one corpus are told from another's."""
    paths = (x and (str(Path(x).absolute()) if Path(x).exists() else x) for x in (text, validation_text))
    source = load_source(tricore_recipe(setting, size, text, validation_text, precision))
    found = {"precision": precision, "corpus": source.fingerprint, "training_tokens": source.training_tokens}
    return dict(zip(("text", "validation_text"), paths, strict=True)) | found


def twin(recipe: Recipe, architecture: str, vocab_size: int = 257) -> Recipe:
    """A peer of the same width and heads, brought closest in size by its MLP or, for Mamba-2, by its depth."""
    ours = recipe.model
    shared = ("hidden_size", "num_hidden_layers", "num_heads", "head_dim", "tie_word_embeddings", "dropout")
    model = ModelRecipe(architecture=architecture, **{x: getattr(ours, x) for x in shared})
    if architecture == "mamba2":
        candidates = [replace(model, num_hidden_layers=n) for n in range(1, 3 * ours.num_hidden_layers)]
    else:
        candidates = [replace(model, mlp_ratio=quarters / 4) for quarters in range(8, 21)]
    wanted = count_parameters(ours, recipe.context, vocab_size)
    closest = min(candidates, key=lambda x: abs(count_parameters(x, recipe.context, vocab_size) - wanted))
    # Compiled, Gated DeltaNet's plain-torch code is far faster, which the others' is not. Short runs never repay that.
    return replace(recipe, model=closest, compile=architecture == "gated_deltanet" and recipe.context > 64)


def train_and_read_longer(training: Training, best_step: bool) -> Row:
    """The run, and the same held-out tokens scored in ever longer windows. GPT-2 has no positions for those."""
    recipe, source = training.recipe, cast(TextSource, training.source)
    if best_step:
        source.quick_validation_tokens = recipe.validation_max_tokens
    row: Row = training.run() | {"by_context": []}
    if best_step:
        row["best_loss"] = min(x["validation"]["loss"] for x in row["history"] if "validation" in x)
    tokens = source.splits["test"][: LONGEST_WINDOWS * CONTEXT_FACTORS[-1] * recipe.context + 1]
    factors = CONTEXT_FACTORS[: 1 if recipe.model.architecture == "gpt2" else None]
    with suppress(torch.OutOfMemoryError):  # as Mamba2 is at long contexts in Transformers 5.17; the run still counts
        for context in (factor * recipe.context for factor in factors if factor * recipe.context < len(tokens)):
            scores = score_text(training.predict, tokens, recipe.changed(context=context))
            row["by_context"].append(scores | {"context": context})
    return row


@cache
def arms(setting: str, size: Size, corpus: str, training_tokens: int, **data: Any) -> dict[str, Arm]:
    chosen, base = SETTINGS[setting][size], tricore_recipe(setting, size, **data)
    share, centre, factor = chosen.sweep

    def arm(label: str, recipe: Recipe, swept: Recipe | None = None) -> Arm:
        """The sweep is scored on the end of the training text, and never reads the text that is reported on."""
        short = (swept or recipe).changed(
            steps=round(base.steps * share),
            learning_rate=centre,
            validation_text=None,
            text_max_tokens=training_tokens,
            validation_fraction=round(min(0.1, TUNING_TOKENS / training_tokens), 6),
            evaluations=0,
        )
        probe = partial(train_and_read_longer, best_step=chosen.reports_best_step)
        return Arm(label, recipe, sweep=Sweep(short, factor), probe=probe)

    found = {"tricore": arm("TriCore", base)} | {x: arm(ARCHITECTURE_NAMES[x], twin(base, x)) for x in PEERS}
    training: dict[str, Row] = {"half": {"steps": base.steps // 2}, "adamw": {"optimizer": "adamw"}}
    for name in chosen.variants:  # they take TriCore's rate, unless the optimizer differs
        label, model = VARIANTS[name]
        recipe = base.changed(model, **training.get(name, {}))
        found[name] = arm(f"TriCore, {label}", recipe, None if name == "adamw" else base)
    return found


STUDY = Study("language", arms)
