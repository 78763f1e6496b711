"""The part of a recipe that describes the model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tricore_hf.settings_tricore import TriCoreSettings

_SHAPE = {"architecture", "hidden_size", "num_hidden_layers", "num_heads", "tie_word_embeddings"}
_SETTINGS_OF = {
    "tricore": _SHAPE | {x.name for x in fields(TriCoreSettings)} | {"discover_roles"},
    "gpt2": _SHAPE | {"dropout", "mlp_ratio", "settings"},
    "mamba2": _SHAPE | {"dropout", "head_dim", "settings"},
    "gated_deltanet": _SHAPE | {"dropout", "head_dim", "mlp_ratio", "settings"},
}
# What fine-tuning may change in its parent, because no weight depends on it.
RETUNABLE = ("dropout", "write_threshold", "write_penalty")
BUILT_IN_ARCHITECTURES = tuple(_SETTINGS_OF)
# Far beyond any model that has been trained. Building even an empty one of a larger size could take hours.
_LARGEST = {"hidden_size": 2**20, "num_hidden_layers": 2**10, "num_heads": 2**12, "mlp_ratio": 2**10}


def require_between(minimum: float, maximum: float, recipe: object, *names: str) -> None:
    """Raise unless each of these fields is None, or a finite number in the range."""
    for name in names:
        value = getattr(recipe, name)
        if value is not None and not (minimum <= value <= maximum and value < math.inf):
            limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
            raise ValueError(f"{name} must be a finite number {limits}, got {value}.")


def names_a_config(architecture: str) -> bool:
    """Whether it is a path or a Hub name, and not a model type."""
    return any(x in architecture for x in "/\\.")


def settings_of(architecture: str) -> set[str]:
    """The fields of `ModelRecipe` that have an effect on this architecture."""
    if names_a_config(architecture):
        return {"architecture", "settings"}
    return _SETTINGS_OF.get(architecture, _SHAPE | {"mlp_ratio", "settings"})


def check_are_settings(names: Iterable[str], architecture: str) -> None:
    for name in names:
        if name not in settings_of(architecture):
            raise ValueError(f"--model.{name} is not a setting of {architecture}, and would be ignored. Remove it.")


@dataclass(kw_only=True)
class ModelRecipe(TriCoreSettings):
    """The model.

    Args:
        architecture: tricore, or a baseline: gpt2, mamba2, gated_deltanet, any other Transformers model type such as
            llama, or the path or Hub name of a Transformers config.
        head_dim: The size of a head. By default the width over the number of heads.
        fast_decay_init: The initial logit of the memory's decay, as one value or one per head. 30 means no decay.
            By default the heads range from 0 to 4.5, which is from a few tokens to about a hundred.
        discover_roles: Whether to find token roles in the training samples. It suits closed grammars, not text.
        mlp_ratio: A baseline's MLP width over its width.
        settings: Further fields of a baseline's Transformers config, as in `--model.settings.n_inner 300`.
    """

    architecture: str = "tricore"
    # Two settings that a config must spell out, and a recipe can leave to follow from the others.
    head_dim: int | None = None  # type: ignore[assignment]
    fast_decay_init: float | list[float] | None = None  # type: ignore[assignment]
    discover_roles: bool = False
    mlp_ratio: float = 4.0
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, largest in _LARGEST.items():
            require_between(1, largest, self, name)
        require_between(1, 2**16, self, "head_dim")
        require_between(0, 2**10, self, "max_loops")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and less than 1, got {self.dropout}.")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads if self.head_dim is None else self.head_dim

    def check_takes(self, changes: Mapping[str, Any]) -> None:
        """Refuse changes that would have no effect, because they are settings of another architecture."""
        differing = [name for name, value in changes.items() if value != getattr(self, name, value)]
        check_are_settings(differing, changes.get("architecture", self.architecture))
