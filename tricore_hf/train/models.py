"""Builds the model that a recipe describes."""

import math
from dataclasses import asdict, fields
from typing import Any

import torch
from torch.nn import functional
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
        embd_pdrop=recipe.dropout,
        attn_pdrop=recipe.dropout,
        resid_pdrop=recipe.dropout,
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


def _gated_deltanet_config(recipe: ModelRecipe, **vocabulary: Any) -> PreTrainedConfig:
    """Transformers has Gated DeltaNet as Qwen3-Next's linear layer. This model has no other kind, and no experts."""
    from transformers import Qwen3NextConfig

    head_dim = recipe.head_dim or recipe.hidden_size // recipe.num_heads
    return Qwen3NextConfig(
        hidden_size=recipe.hidden_size,
        num_hidden_layers=recipe.num_hidden_layers,
        layer_types=["linear_attention"] * recipe.num_hidden_layers,
        linear_num_key_heads=recipe.num_heads,
        linear_num_value_heads=recipe.num_heads,
        linear_key_head_dim=head_dim,
        linear_value_head_dim=head_dim,
        num_experts=0,
        use_cache=False,  # its cache needs an attention layer, so `generate` reads the whole row for each token
        intermediate_size=round(recipe.mlp_ratio * recipe.hidden_size),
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
    if recipe.architecture == "gated_deltanet":
        return _gated_deltanet_config(recipe, **vocabulary)
    return _tricore_config(recipe, **vocabulary)


def count_parameters(recipe: ModelRecipe, longest_row: int, vocab_size: int) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            build_config(recipe, longest_row, vocab_size=vocab_size)
        ).num_parameters()


@torch.no_grad()
def _lengthen_memories(model: PreTrainedModel) -> None:
    """Start Gated DeltaNet's time steps between 0.001 and 0.1, as its paper does. Qwen's forget within a token."""
    for name, bias in model.named_parameters():
        if name.endswith("dt_bias"):
            bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()  # the inverse of softplus


def _add_dropout(model: PreTrainedModel, share: float) -> None:
    """For the peers that have none: on the embeddings and on each residual branch, as in GPT-2."""
    branches = [x for name, x in model.named_modules() if name.endswith((".mixer", ".linear_attn", ".mlp"))]
    for module in (model.get_input_embeddings(), *branches):
        module.register_forward_hook(lambda module, _, output: functional.dropout(output, share, module.training))


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    names = model._no_split_modules
    return [x for x in model.modules() if any(kind.__name__ in names for kind in type(x).__mro__)]  # FSDP subclasses


def build_model(recipe: ModelRecipe, source: Source) -> PreTrainedModel:
    """A freshly initialised model on the CPU, from torch's global random state."""
    vocabulary = {name: getattr(source.tokenizer, name) for name in _SPECIAL_TOKENS}
    if recipe.architecture == "tricore" and recipe.discover_roles:
        vocabulary |= discover_roles(source.batch(0, slice(None), torch.device("cpu"))["input_ids"])
    config = build_config(recipe, source.longest_row, vocab_size=len(source.tokenizer), **vocabulary)
    model = AutoModelForCausalLM.from_config(config)
    if recipe.architecture == "gated_deltanet":
        _lengthen_memories(model)
    if recipe.dropout and recipe.architecture in ("mamba2", "gated_deltanet"):
        _add_dropout(model, recipe.dropout)
    model.generation_config.update(**source.generation_defaults)
    return model
