"""Builds the model that a recipe describes."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import has_file

import tricore_hf.auto  # noqa: F401
from tricore_hf.configuration_tricore import TriCoreConfig
from tricore_hf.data.examples.encoding import example_format
from tricore_hf.loading import load_tokenizer, locate
from tricore_hf.roles import discover_roles
from tricore_hf.settings_tricore import TriCoreSettings
from tricore_hf.train.baselines import adapt_baseline, baseline_config
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.parent import load_parent
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Source

_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
_DECAY_LOGITS = (0.0, 1.0, 2.5, 4.5)  # memories that last about 2, 4, 13 and 90 tokens


def _tricore_config(recipe: ModelRecipe, **vocabulary: Any) -> PreTrainedConfig:
    settings = {x.name: getattr(recipe, x.name) for x in fields(TriCoreSettings)}
    settings["head_dim"] = recipe.head_size
    if recipe.fast_decay_init is None:
        places = np.linspace(1, 0, recipe.num_heads)[::-1]  # a single head gets the longest memory
        settings["fast_decay_init"] = np.interp(places, np.linspace(0, 1, 4), _DECAY_LOGITS).round(3).tolist()
    return TriCoreConfig(**settings, **vocabulary)


def build_config(recipe: ModelRecipe, longest_row: int, **vocabulary: Any) -> PreTrainedConfig:
    """`vocabulary` is its size, with any special tokens and roles."""
    vocabulary = dict.fromkeys(_SPECIAL_TOKENS) | vocabulary
    if recipe.architecture == "tricore":
        return _tricore_config(recipe, **vocabulary)
    return baseline_config(recipe, longest_row, vocabulary)


def count_parameters(recipe: ModelRecipe, longest_row: int, vocab_size: int) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            build_config(recipe, longest_row, vocab_size=vocab_size)
        ).num_parameters()


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    names = model._no_split_modules or ()
    return [x for x in model.modules() if any(kind.__name__ in names for kind in type(x).__mro__)]  # FSDP subclasses


def _was_trained_on_examples(name: str) -> bool:
    return has_file(locate(name), "tokenizer_config.json") and bool(example_format(load_tokenizer(name)))


def build_model(recipe: Recipe, source: Source) -> PreTrainedModel:
    """The model on the CPU: the recipe's parent, or else one freshly initialised from torch's global random state."""
    if recipe.init_from is not None:
        model = load_parent(recipe, source)
        # A model of text samples at length, and a model of examples answers and stops.
        if recipe.examples or (recipe.text and _was_trained_on_examples(recipe.init_from)):
            model.generation_config.update(**source.generation_defaults)
        return model
    vocabulary = {name: getattr(source.tokenizer, name) for name in _SPECIAL_TOKENS}
    if recipe.model.architecture == "tricore" and recipe.model.discover_roles:
        vocabulary |= discover_roles(source.batch(0, slice(None), torch.device("cpu"))["input_ids"])
    config = build_config(recipe.model, source.longest_row, vocab_size=source.vocab_size, **vocabulary)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    adapt_baseline(model, recipe.model)
    if recipe.model.architecture != "tricore":  # other models would generate from a pad's logits
        source.tokenizer.padding_side = "left"
    model.generation_config.update(**source.generation_defaults)
    return model
