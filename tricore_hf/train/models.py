"""Builds the model that a recipe describes."""

from dataclasses import asdict, fields
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tricore_hf.configuration_tricore import TriCoreConfig
from tricore_hf.roles import discover_roles
from tricore_hf.train.recipe import ModelRecipe
from tricore_hf.train.sources.base import Source


def _tricore_config(recipe: ModelRecipe, **vocabulary: Any) -> PreTrainedConfig:
    known = {field.name for field in fields(TriCoreConfig)}
    settings = {name: value for name, value in asdict(recipe).items() if name in known}
    if recipe.head_dim is None:
        settings["head_dim"] = recipe.hidden_size // recipe.num_heads
    return TriCoreConfig(**settings, **vocabulary)


def _gpt2_config(recipe: ModelRecipe, positions: int, **vocabulary: Any) -> PreTrainedConfig:
    from transformers import GPT2Config

    return GPT2Config(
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


def build_model(recipe: ModelRecipe, source: Source) -> PreTrainedModel:
    """A freshly initialised model on the CPU, from torch's global random state."""
    tokenizer = source.tokenizer
    vocabulary: dict[str, Any] = {"vocab_size": len(tokenizer)}
    vocabulary |= {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    if recipe.architecture == "gpt2":
        config = _gpt2_config(recipe, source.longest_row, **vocabulary)
    else:
        if recipe.discover_roles:
            vocabulary |= discover_roles(source.batch(0, slice(None), torch.device("cpu"))["input_ids"])
        config = _tricore_config(recipe, **vocabulary)
    model = AutoModelForCausalLM.from_config(config)
    model.loss_type = "ForCausalLM"  # Transformers cannot tell from the name GPT2LMHeadModel
    model.generation_config.update(**source.generation_defaults)
    return model
