"""TriCore's configuration. The architecture comes from the bedrock-tricore package."""

# No `from __future__ import annotations` here: it would turn off @strict's type checks.
import math
from dataclasses import field
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .settings_tricore import TriCoreSettings

FORMAT_VERSION = 3
ROLE_FIELDS = ("no_write_token_ids", "hold_trace_token_ids", "reset_trace_token_ids")
# bedrock-tricore's settings. Its decay is the config's default too, but not that of a track's recipe.
REFERENCE_SETTINGS: dict[str, Any] = {"role_penalty": 8.0, "fast_decay_init": 4.5, "zero_init_offsets": False}

_AUTO_MAP = {
    "AutoConfig": "configuration_tricore.TriCoreConfig",
    "AutoModel": "modeling_tricore.TriCoreModel",
    "AutoModelForCausalLM": "modeling_tricore.TriCoreForCausalLM",
    "AutoModelForSequenceClassification": "modeling_tricore.TriCoreForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_tricore.TriCoreForTokenClassification",
}
_MINIMUM = {"vocab_size": 1, "hidden_size": 2, "num_hidden_layers": 1, "num_heads": 1, "head_dim": 1, "max_loops": 0}


def check_format_version(version: int, what: str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, and this code reads versions up to {newest}. Upgrade tricore_hf."
        )


@strict
class TriCoreConfig(PreTrainedConfig, TriCoreSettings):
    """A TriCore model's vocabulary and token roles, beside the settings of `TriCoreSettings`.

    Args:
        vocab_size: The number of token ids.
        no_write_token_ids: Tokens that are not written to the memory.
        hold_trace_token_ids: Tokens that leave the key trace as it is.
        reset_trace_token_ids: Tokens after which the key trace is zeroed.
    """

    model_type = "tricore"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012
    _auto_class = "AutoConfig"  # makes save_pretrained copy this file

    vocab_size: int = 256
    no_write_token_ids: list[int] = field(default_factory=list)
    hold_trace_token_ids: list[int] = field(default_factory=list)
    reset_trace_token_ids: list[int] = field(default_factory=list)

    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version(self.format_version, "This TriCore checkpoint")
        self.format_version = FORMAT_VERSION  # an older config may gain fields that older code would silently ignore
        # Transformers would record only the class that was saved, and the other Auto classes would then fail.
        super().__post_init__(**kwargs | {"auto_map": dict(_AUTO_MAP)})

    def validate_architecture(self) -> None:
        for name, minimum in _MINIMUM.items():
            if getattr(self, name) < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {getattr(self, name)}.")
        for name in ("dropout", "write_threshold"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and less than 1, got {getattr(self, name)}.")
        if not 0 <= self.write_penalty < math.inf:
            raise ValueError(f"write_penalty must be a finite number of at least 0, got {self.write_penalty}.")
        for name in ("gate_gain", "trace_gate_init", "readout_init"):
            if not math.isfinite(getattr(self, name)):
                raise ValueError(f"{name} must be a finite number, got {getattr(self, name)}.")

    def validate_decays(self) -> None:
        decays, layers = self.fast_decay_per_head, self.num_hidden_layers
        if len(decays) != self.num_heads or not all(map(math.isfinite, decays)):
            raise ValueError(
                f"fast_decay_init must be one finite number, or one for each of the {self.num_heads} heads, "
                f"got {self.fast_decay_init}."
            )
        by_layer = self.layer_decay_init or []
        if len(by_layer) > layers or not all(x is None or math.isfinite(x) for x in by_layer):
            raise ValueError(
                f"layer_decay_init must hold a finite number or None for at most {layers} layers, got {by_layer}."
            )
        if not all(0 <= x < layers for x in self.fixed_decay_layers or ()):
            raise ValueError(f"fixed_decay_layers must be from 0 to {layers - 1}, got {self.fixed_decay_layers}.")

    def validate_roles(self) -> None:
        for name in ROLE_FIELDS:
            if outside := [i for i in getattr(self, name) if not 0 <= i < self.vocab_size]:
                raise ValueError(f"{name} holds {outside}, outside the vocabulary of {self.vocab_size} ids.")
            if self.pad_token_id in getattr(self, name):
                raise ValueError(
                    f"pad_token_id {self.pad_token_id} is also in {name}. generate() would hide that token as "
                    "padding: choose a pad token without a role."
                )
        if self.role_penalty is not None and not 0 <= self.role_penalty < math.inf:
            raise ValueError(f"role_penalty must be None or a finite number of at least 0, got {self.role_penalty}.")

    @property
    def fast_decay_per_head(self) -> list[float]:
        values = self.fast_decay_init
        return [float(x) for x in values] if isinstance(values, list) else [float(values)] * self.num_heads

    def initial_decays(self, layer: int) -> list[float]:
        """The logit that each head of this layer starts with."""
        own = dict(enumerate(self.layer_decay_init or ())).get(layer)
        return self.fast_decay_per_head if own is None else [float(own)] * self.num_heads

    @property
    def role_token_ids(self) -> set[int]:
        return {token for name in ROLE_FIELDS for token in getattr(self, name)}

    @property
    def has_roles(self) -> bool:
        return bool(self.role_token_ids)
