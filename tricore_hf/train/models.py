"""Builds the model that a recipe describes."""

from dataclasses import asdict, fields
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tricore_hf.configuration_tricore import TriCoreConfig
from tricore_hf.roles import discover_roles
from tricore_hf.train.recipe import ModelRecipe
from tricore_hf.train.sources.base import Source

_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")


def _tricore_config(recipe: ModelRecipe, **vocabulary: Any) -> PreTrainedConfig:
    known = {field.name for field in fields(TriCoreConfig)}
    settings = {name: value for name, value in asdict(recipe).items() if name in known}
    if recipe.head_dim is None:
        settings["head_dim"] = recipe.hidden_size // recipe.num_heads
    return TriCoreConfig(**settings, **vocabulary)


def _gpt2_config(recipe: ModelRecipe, positions: int, **vocabulary: Any) -> PreTrainedConfig:
    from transformers import AttentionInterface, GPT2Config
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Compiled or graphed, "sdpa" builds a T × T mask and loses its flash kernel. Under a name that has no mask builder
    # it is plainly causal, which suits training's unpadded rows. The name is not saved with the model.
    AttentionInterface.register("unpadded_sdpa", sdpa_attention_forward)
    return GPT2Config(
        attn_implementation="unpadded_sdpa",
        n_embd=recipe.hidden_size,
        n_layer=recipe.num_hidden_layers,
        n_head=recipe.num_heads,
        n_inner=round(recipe.mlp_ratio * recipe.hidden_size),
        n_positions=positions,
        activation_function="gelu_pytorch_tanh",  # GPT-2's own GELU, as one fast op
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        tie_word_embeddings=recipe.tie_word_embeddings,
        **vocabulary,
    )


def _mamba2_config(recipe: ModelRecipe, **vocabulary: Any) -> PreTrainedConfig:
    from transformers import Mamba2Config

    head_dim = 2 * recipe.hidden_size // recipe.num_heads  # its heads share twice the width
    return Mamba2Config(
        hidden_size=recipe.hidden_size,
        num_hidden_layers=recipe.num_hidden_layers,
        num_heads=recipe.num_heads,
        head_dim=head_dim,
        state_size=recipe.head_dim or recipe.hidden_size // recipe.num_heads,
        n_groups=1,
        chunk_size=32,
        tie_word_embeddings=recipe.tie_word_embeddings,
        **vocabulary,
    )


def build_config(recipe: ModelRecipe, longest_row: int, **vocabulary: Any) -> PreTrainedConfig:
    """`vocabulary` is its size, with any special tokens and roles."""
    vocabulary = dict.fromkeys(_SPECIAL_TOKENS) | vocabulary
    if recipe.architecture == "gpt2":
        return _gpt2_config(recipe, longest_row, **vocabulary)
    if recipe.architecture == "mamba2":
        return _mamba2_config(recipe, **vocabulary)
    return _tricore_config(recipe, **vocabulary)


def build_model(recipe: ModelRecipe, source: Source) -> PreTrainedModel:
    """A freshly initialised model on the CPU, from torch's global random state."""
    vocabulary = {name: getattr(source.tokenizer, name) for name in _SPECIAL_TOKENS}
    if recipe.architecture == "tricore" and recipe.discover_roles:
        vocabulary |= discover_roles(source.batch(0, slice(None), torch.device("cpu"))["input_ids"])
    config = build_config(recipe, source.longest_row, vocab_size=len(source.tokenizer), **vocabulary)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**source.generation_defaults)
    return model
