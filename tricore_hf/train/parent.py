"""What a fine-tuning run takes from the model that it starts from: its shape, its tokenizer and its weights."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import has_file

from tricore_hf.digest_tricore import weights_digest
from tricore_hf.loading import load_tokenizer, load_weights, locate
from tricore_hf.settings_tricore import TriCoreSettings
from tricore_hf.train.model_recipe import RETUNABLE, ModelRecipe
from tricore_hf.train.recipe import Recipe

if TYPE_CHECKING:
    from tricore_hf.train.sources.base import Source


def _config(name: str) -> PreTrainedConfig:
    config = AutoConfig.from_pretrained(locate(name), trust_remote_code=False)
    if config.model_type != "tricore":
        raise ValueError(f"--init_from takes a TriCore model, and {name} is a {config.model_type} model.")
    return config


def check_is_parent(name: str, parent: Mapping[str, str]) -> None:
    """A run's parent may have moved, and is recognised by its weights."""
    if weights_digest(load_weights(name, dtype=torch.float32)) != parent["digest"]:
        raise ValueError(f"Cannot resume from another model: the run began from {parent['name']}, and not from {name}.")


def inherit_shape(recipe: Recipe, name: str, given: Mapping[str, Any]) -> Recipe:
    """The recipe with the parent's model. Of the model's options that were `given`, only `RETUNABLE` may differ."""
    config = _config(name)
    model = ModelRecipe(**{x.name: getattr(config, x.name) for x in fields(TriCoreSettings)})
    for option, value in given.items():
        if option not in RETUNABLE and value is not None and value != getattr(model, option):
            raise ValueError(
                f"--model.{option} is {value}, and {name} has {getattr(model, option)}. --init_from brings the "
                "model's shape, so remove that option."
            )
    return replace(recipe, model=model)


def with_parents_tokenizer(recipe: Recipe) -> Recipe:
    """The recipe by which the text is read. A parent that was saved without a tokenizer needs --tokenizer."""
    if recipe.init_from is None or recipe.track is not None:
        return recipe
    folder = locate(recipe.init_from)
    has_tokenizer = has_file(folder, "tokenizer_config.json")
    if recipe.train_tokenizer is not None or (has_tokenizer and recipe.tokenizer is not None):
        raise ValueError(f"--init_from brings the tokenizer of {recipe.init_from}, so remove the tokenizer's option.")
    if not has_tokenizer and recipe.tokenizer is None:
        raise ValueError(f"{recipe.init_from} has no tokenizer. Name the one that it was trained with in --tokenizer.")
    return replace(recipe, tokenizer=folder) if has_tokenizer else recipe


def load_parent(recipe: Recipe, source: "Source") -> PreTrainedModel:
    """The parent in fp32 on the CPU, with the recipe's dropout and write gate."""
    name, retuned = str(recipe.init_from), {x: getattr(recipe.model, x) for x in RETUNABLE}
    if inherit_shape(recipe, name, {}).changed(retuned).model != recipe.model:
        raise ValueError(f"The recipe's model is not that of {name}. Make the recipe with `presets.make_recipe`.")
    model = load_weights(name, dtype=torch.float32)
    if model.config.vocab_size < source.vocab_size:
        raise ValueError(f"{name} knows {model.config.vocab_size} token ids, and the data has {source.vocab_size}.")
    if recipe.is_task and load_tokenizer(name).get_vocab() != source.tokenizer.get_vocab():
        raise ValueError(f"{name} has another vocabulary than the task, so its ids would mean other words.")
    model.config.update(retuned | {"use_cache": True})  # Trainer leaves the cache off
    model.config.validate()
    return model
