"""The models that TriCore is compared with. All of them come from Transformers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from tricore_hf.train.model_recipe import ModelRecipe, names_a_config

Fields = dict[str, Any]
# On shorter rows, the backward pass of torch's CPU attention is up to four times slower in bf16 than in fp32.
_LONG_ROW = 256


def _attention(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if not (query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16) or key.shape[2] >= _LONG_ROW:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        output, weights = sdpa_attention_forward(module, query.float(), key.float(), value.float(), *args, **kwargs)
    return output.to(query.dtype), weights


def _gpt2(recipe: ModelRecipe, positions: int) -> Fields:
    # Compiled or graphed, "sdpa" builds a T × T mask and loses its flash kernel. Under a name that has no mask builder
    # it is plainly causal, which suits training's unpadded rows. The name is not saved with the model.
    AttentionInterface.register("unpadded_sdpa", _attention)
    return {
        "attn_implementation": "unpadded_sdpa",
        "n_embd": recipe.hidden_size,
        "n_layer": recipe.num_hidden_layers,
        "n_head": recipe.num_heads,
        "n_inner": round(recipe.mlp_ratio * recipe.hidden_size),
        "n_positions": positions,
        "activation_function": "gelu_pytorch_tanh",  # GPT-2's own GELU, as one fast op
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), recipe.dropout),
    }


def _mamba2(recipe: ModelRecipe) -> Fields:
    return {
        "hidden_size": recipe.hidden_size,
        "num_hidden_layers": recipe.num_hidden_layers,
        "num_heads": recipe.num_heads,
        "head_dim": 2 * recipe.hidden_size // recipe.num_heads,  # its heads share twice the width
        "state_size": recipe.head_size,
        "n_groups": 1,
        "chunk_size": 32,
    }


def _gated_deltanet(recipe: ModelRecipe) -> Fields:
    """Transformers has Gated DeltaNet as Qwen3-Next's linear layer. This model has no other kind, and no experts."""
    return {
        "hidden_size": recipe.hidden_size,
        "num_hidden_layers": recipe.num_hidden_layers,
        "layer_types": ["linear_attention"] * recipe.num_hidden_layers,
        "linear_num_key_heads": recipe.num_heads,
        "linear_num_value_heads": recipe.num_heads,
        "linear_key_head_dim": recipe.head_size,
        "linear_value_head_dim": recipe.head_size,
        "num_experts": 0,
        "use_cache": False,  # its cache needs an attention layer, so `generate` reads the whole row for each token
        "intermediate_size": round(recipe.mlp_ratio * recipe.hidden_size),
    }


def _any_model_type(recipe: ModelRecipe, positions: int) -> Fields:
    """The recipe's shape, under those of the usual names that the model type has."""
    if recipe.architecture not in CONFIG_MAPPING:
        raise ValueError(
            f"There is no architecture {recipe.architecture!r}. Name tricore, gpt2, mamba2, gated_deltanet, another "
            "Transformers model type, or the path of a config."
        )
    shape = {
        "hidden_size": recipe.hidden_size,
        "num_hidden_layers": recipe.num_hidden_layers,
        "num_attention_heads": recipe.num_heads,
        "num_key_value_heads": recipe.num_heads,
        "intermediate_size": round(recipe.mlp_ratio * recipe.hidden_size),
        "max_position_embeddings": positions,
    }
    stock = AutoConfig.for_model(recipe.architecture)
    return {stock.attribute_map.get(name, name): value for name, value in shape.items() if hasattr(stock, name)}


def baseline_config(recipe: ModelRecipe, positions: int, vocabulary: Fields) -> PreTrainedConfig:
    name = model_type = recipe.architecture
    shape: Fields = {"tie_word_embeddings": recipe.tie_word_embeddings}
    if names_a_config(name):
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False).to_diff_dict()
        model_type = shape.pop("model_type")
    elif name == "gpt2":
        shape |= _gpt2(recipe, positions)
    elif name == "mamba2":
        shape |= _mamba2(recipe)
    elif name == "gated_deltanet":
        model_type, shape = "qwen3_next", shape | _gated_deltanet(recipe)
    else:
        shape |= _any_model_type(recipe, positions)
    stock = AutoConfig.for_model(model_type)
    if model_type == "tricore" or type(stock) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"--model.architecture {name} is no baseline: it must be a causal model of Transformers' own.")
    if type(stock) in MODEL_FOR_MASKED_LM_MAPPING and not (shape | recipe.settings).get("is_decoder"):
        raise ValueError(f"{name} is a masked language model, which would see what it predicts. Name a causal model.")
    for setting in recipe.settings:  # a config takes any name, and ignores those that it does not know
        if not hasattr(stock, setting):
            raise ValueError(f"--model.settings.{setting} is not a field of {type(stock).__name__}.")
    return AutoConfig.for_model(model_type, **shape | recipe.settings | vocabulary)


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


def adapt_baseline(model: PreTrainedModel, recipe: ModelRecipe) -> None:
    """What a baseline's config cannot say."""
    if recipe.architecture == "gated_deltanet":
        _lengthen_memories(model)
    if recipe.dropout and recipe.architecture in ("mamba2", "gated_deltanet"):
        _add_dropout(model, recipe.dropout)
