"""Random weights in the shapes of the shipped recipes, each built once, and the GPT-2 of the same depth and width."""

import atexit
import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tricore_hf import quantized
from tricore_hf.data.tokenizers import byte_tokenizer, own_tokenizer
from tricore_hf.loading import load_weights
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.models import build_config, count_parameters
from tricore_hf.train.presets import load_recipe

Precision = Literal["fp32", "bf16", "int8", "int4"]


@dataclass(frozen=True)
class Size:
    label: str
    recipe: str
    vocab_size: int
    data: tuple[str, ...] = ("text",)  # the options that name its data, on which its defaults depend
    changes: tuple[tuple[str, int], ...] = ()
    positions: int = 1024  # GPT-2's

    def shape(self, architecture: str = "tricore") -> ModelRecipe:
        ours = replace(_recipe_model(self.recipe, self.data), **dict[str, Any](self.changes))
        shared = ("hidden_size", "num_hidden_layers", "num_heads", "tie_word_embeddings")
        theirs = ModelRecipe(architecture=architecture, **{name: getattr(ours, name) for name in shared})
        return ours if architecture == "tricore" else theirs

    @property
    def parameters(self) -> int:
        return _parameters(self)

    @property
    def is_large(self) -> bool:
        """Then every thread helps, so the baselines need not be tried on one."""
        return self.shape().hidden_size >= 512

    @property
    def steps(self) -> int:
        """How many tokens a baseline decodes in one call."""
        return 16 if self.is_large else 128


SMALL = Size("0.9M", "text_cpu", 257)
MEDIUM = Size("3.4M", "text_gpu", 257)
BOOKS = Size("7.7M", "books", 4096)
LARGE = Size("128M", "text_pretrain", 50257)
READER = Size("reader", "babilong", 4096, ("examples", "background"))
ODD = Size("D=96", "text_cpu", 257, changes=(("hidden_size", 96), ("num_hidden_layers", 3)))
SIZES = (SMALL, MEDIUM, BOOKS, LARGE, READER, ODD)


@cache
def _recipe_model(name: str, data: tuple[str, ...]) -> ModelRecipe:
    return load_recipe(name, **dict.fromkeys(data, "unread")).model


@cache
def _parameters(size: Size) -> int:
    return count_parameters(size.shape(), size.positions, size.vocab_size)


def scratch() -> Path:
    """A new folder that lasts as long as this process."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


@cache
def tokenizer(size: Size) -> PreTrainedTokenizerFast:
    """It reads each byte as one token, and has a word to write for every further id."""
    spec = json.loads((base := byte_tokenizer()).backend_tokenizer.to_str())
    spec["model"]["vocab"] = base.get_vocab() | {f"Ġ{x}": x for x in range(len(base), size.vocab_size)}
    return own_tokenizer(Tokenizer.from_str(json.dumps(spec)))


def save(model: Any, tokenizer: PreTrainedTokenizerFast) -> str:
    model.save_pretrained(folder := scratch())
    tokenizer.save_pretrained(folder)
    return str(folder)


@cache
def checkpoint(architecture: str, size: Size) -> str:
    """It has no end token, so it generates as many tokens as are asked for."""
    config = build_config(size.shape(architecture), size.positions, vocab_size=size.vocab_size)
    return save(AutoModelForCausalLM.from_config(config), tokenizer(size))


@cache
def loaded(architecture: str, size: Size, precision: Precision) -> Any:
    if precision in ("int8", "int4"):
        return quantized(loaded(architecture, size, "fp32"), precision)
    return load_weights(checkpoint(architecture, size), torch.bfloat16 if precision == "bf16" else torch.float32)
