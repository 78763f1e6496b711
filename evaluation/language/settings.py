"""What the language study compares: its settings, and the arms that run in each."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from evaluation.recipes import read_recipe
from tricore_hf.cards import ARCHITECTURE_NAMES
from tricore_hf.train.models import count_parameters
from tricore_hf.train.recipe import Architecture, ModelRecipe, Recipe

Size = Literal["cpu", "full"]
Precision = Literal["no", "bf16"]
PEERS = ("gpt2", "mamba2", "gated_deltanet")
LABELS = ARCHITECTURE_NAMES | {
    "hops": "TriCore, max_loops=2",
    "reference_block": "TriCore, no lookback or gated MLP",
    "no_lookback": "TriCore, no lookback",
    "plain_mlp": "TriCore, no gated MLP",
    "half": "TriCore, half the steps",
    "plain_init": "TriCore, untied, with default start and gain",
    "adamw": "TriCore, AdamW alone",
}
SWEPT = ("tricore", *PEERS, "adamw")  # the other arms take TriCore's rate
_BYTES = 257


@dataclass(frozen=True)
class Setting:
    recipe: str
    arms: tuple[str, ...]
    model: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    sweep_fraction: float = 0.25  # of the steps
    sweep_centre: float = 0.003
    sweep_factor: float = 3.0
    reports_best_step: bool = False  # as nanoGPT does where a run overfits


_ARMS = ("tricore", *PEERS, "hops")
_BOOKS_ARMS = (*_ARMS, "reference_block", "no_lookback", "plain_mlp", "half")
_NANOGPT_CPU = Setting(
    "text_cpu", (*_ARMS, "reference_block", "plain_init", "adamw"), sweep_centre=0.006, sweep_factor=2.0
)
_NANOGPT_GPU_MODEL = {"hidden_size": 384, "num_hidden_layers": 5, "num_heads": 6, "dropout": 0.2}
# The slowest arm takes up to 20 minutes on one core.
_CPU_BUDGET = {"context": 256, "batch_size": 8, "steps": 2560, "validation_max_tokens": 2**19}
# Short sweeps favour rates that are too high for the whole run, so the books get a longer and finer one.
_CLOSE_SWEEP: dict[str, Any] = {"sweep_fraction": 0.5, "sweep_factor": 2.0}
SETTINGS: dict[str, dict[Size, Setting]] = {
    "nanogpt_cpu": {"full": _NANOGPT_CPU, "cpu": _NANOGPT_CPU},
    "nanogpt_gpu": {
        "full": Setting(
            "text_gpu", _ARMS, _NANOGPT_GPU_MODEL, {"context": 256, "batch_size": 64}, reports_best_step=True
        ),
        "cpu": Setting("text_cpu", _ARMS, {"dropout": 0.1}, _CPU_BUDGET, sweep_fraction=0.125, sweep_centre=0.009),
    },
    "books": {
        "full": Setting("text_gpu", _BOOKS_ARMS, **_CLOSE_SWEEP),
        "cpu": Setting("text_cpu", _BOOKS_ARMS, {}, _CPU_BUDGET, sweep_centre=0.006, **_CLOSE_SWEEP),
    },
}


def tricore_recipe(setting: Setting, text: str, validation_text: str | None, precision: Precision = "bf16") -> Recipe:
    recipe = read_recipe(setting.recipe, f"--text={text}")
    return recipe.changed(
        setting.model, **setting.changes, validation_text=validation_text, mixed_precision=precision, evaluations=10
    )


def twin(recipe: Recipe, architecture: Architecture) -> Recipe:
    """A peer of the same width and heads, brought closest in size by its MLP or, for Mamba2, by its depth."""
    ours = recipe.model
    shared = ("hidden_size", "num_hidden_layers", "num_heads", "head_dim", "tie_word_embeddings", "dropout")
    peer = replace(recipe, model=ModelRecipe(architecture, **{x: getattr(ours, x) for x in shared}))
    if architecture == "mamba2":
        candidates = [peer.changed({"num_hidden_layers": n}) for n in range(1, 3 * ours.num_hidden_layers)]
    else:
        candidates = [peer.changed({"mlp_ratio": quarters / 4}) for quarters in range(8, 21)]

    def size(x: Recipe) -> int:
        return count_parameters(x.model, x.context, _BYTES)

    wanted = size(recipe)
    return min(candidates, key=lambda x: abs(size(x) - wanted))


def arm_recipe(base: Recipe, arm: str) -> Recipe:
    if arm in PEERS:
        # Compiled, its plain-torch code is far faster, which the other models' is not. Short runs never repay that.
        return twin(base, cast(Architecture, arm)).changed(compile=arm == "gated_deltanet" and base.context > 64)
    return {
        "tricore": base,
        "hops": base.changed({"max_loops": 2}),
        "reference_block": base.changed({"lookback": False, "gated_mlp": False}),
        "no_lookback": base.changed({"lookback": False}),
        "plain_mlp": base.changed({"gated_mlp": False}),
        "half": base.changed(steps=base.steps // 2),
        "plain_init": base.changed({"text_init": False, "tie_word_embeddings": False, "gate_gain": 8.0}),
        "adamw": base.changed(optimizer="adamw"),
    }[arm]
