"""Loads a model and its tokenizer by name, without running any code that comes with them."""

import importlib.util
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    has_file,
)

import tricore_hf.auto  # noqa: F401
from tricore_hf.data.corpus.locations import is_hub_name
from tricore_hf.devices import pick_device
from tricore_hf.pretrained import SHIPPED, pretrained_path
from tricore_hf.publishing_tricore import TOKENIZER_FILES
from tricore_hf.quantisation import Precision, quantized
from tricore_hf.run_files import say_which_model


def locate(name: str | os.PathLike[str]) -> str:
    """The folder that a name stands for, or else the name itself, which is then one on the Hub.

    A folder of the user's wins over a shipped checkpoint, and that over the Hub.
    """
    name = os.fspath(name)
    path = Path(os.path.expanduser(name))
    if not name:  # as from an unset shell variable, which must not mean the working directory
        raise ValueError("The model's name is empty.")
    if path.is_dir():
        return str(path)
    if name in SHIPPED:
        return pretrained_path(name)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file. Name the folder that holds the model.")
    if is_hub_name(name) or re.fullmatch(r"\w[\w.-]*", name):
        return name
    raise FileNotFoundError(f"No such folder: {name}.")


def load_model(
    checkpoint: str, device: str | None = None, quantize: Precision | None = None
) -> tuple[PreTrainedModel, Any]:
    """The model, on the device that `pick_device` gives, and its tokenizer. No code from the checkpoint is run."""
    chosen, model = pick_device(device), load_weights(checkpoint, quantize=quantize)
    tokenizer = load_tokenizer(checkpoint)
    ids, size = max(tokenizer.get_vocab().values(), default=-1) + 1, model.config.get_text_config().vocab_size
    if ids > size:
        raise ValueError(
            f"The tokenizer in {checkpoint} has {ids:,} ids, and the model only {size:,}. Save the model's own "
            "tokenizer there, or resize the model's embeddings."
        )
    return model.to(chosen), tokenizer


def load_weights(
    checkpoint: str, dtype: torch.dtype | None = None, quantize: Precision | None = None
) -> PreTrainedModel:
    """The model of a run, a Transformers or peft folder, a shipped checkpoint or a Hub repository, on the CPU."""
    if quantize is not None:
        return quantized(load_weights(checkpoint, dtype), quantize)
    source = locate(checkpoint)
    if os.path.isdir(source):
        _check_folder(Path(source))
    if base := _base_of_adapter(source):
        return _with_adapter(load_weights(base, dtype), source)
    with _reading("config", source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not any(has_file(source, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        raise FileNotFoundError(
            f"{source} has no {SAFE_WEIGHTS_NAME}. Pickled weights, such as pytorch_model.bin, are never read."
        )
    with _reading("weights", source):
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # Transformers fills in random values for the first two, and leaves out the last.
    if missing := report["missing_keys"]:
        raise ValueError(f"The weights in {source} lack {', '.join(sorted(missing))}.")
    unfit = [name for name, *_ in report["mismatched_keys"]]
    if unfit := unfit or [name for name in report["unexpected_keys"] if _is_of_a_block(name, model)]:
        raise ValueError(f"The weights in {source} do not fit its {CONFIG_NAME}, as {min(unfit)} shows.")
    return model


def load_tokenizer(checkpoint: str) -> Any:
    source = locate(checkpoint)
    if not any(has_file(source, name) for name in TOKENIZER_FILES if "*" not in name):
        if base := _base_of_adapter(source):
            return load_tokenizer(base)
        # For some architectures, Transformers would make up an empty one.
        raise FileNotFoundError(f"{source} has no tokenizer. Add the model's own, with tokenizer.save_pretrained.")
    with _reading("tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise ValueError(f"The tokenizer in {source} has no vocabulary. Save it again, with tokenizer.save_pretrained.")
    return tokenizer


def _is_of_a_block(name: str, model: PreTrainedModel) -> bool:
    """Other architectures' files often hold old buffers and further heads, which do no harm."""
    return model.config.model_type == "tricore" and name.startswith("model.")


@contextmanager
def _reading(part: str, source: str) -> Iterator[None]:
    """The libraries raise errors of any type for a damaged file, `Exception` itself included."""
    try:
        yield
    except (SafetensorError, json.JSONDecodeError) as error:
        verb = "are" if part == "weights" else "is"
        raise ValueError(f"The {part} in {source} {verb} truncated or damaged: {error}") from error
    except (MemoryError, StrictDataclassError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if part == "config" and isinstance(error, OSError) and not os.path.isdir(source):
            shipped = f", nor a shipped checkpoint ({', '.join(SHIPPED)})" * bool(SHIPPED)
            raise OSError(f"{source} is not a folder{shipped}, and the Hub did not supply it: {cause}") from error
        raise ValueError(f"Cannot load the {part} in {source}: {cause}") from error


def _check_folder(folder: Path) -> None:
    say_which_model(folder)
    if not any((folder / name).is_file() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME)):
        inside = sorted(folder.glob(f"*/*{CONFIG_NAME}"), key=lambda file: file.stat().st_mtime)
        hint = f" Name a folder that does, such as {inside[-1].parent}." if inside else ""
        raise FileNotFoundError(f"{folder} holds no model: it has no {CONFIG_NAME}.{hint}")


def _base_of_adapter(source: str) -> str | None:
    """The model that a folder with only a peft adapter, as trl saves it, was trained on top of."""
    if Path(source, CONFIG_NAME).is_file() or not Path(source, ADAPTER_CONFIG_NAME).is_file():
        return None
    with _reading("adapter", source):
        base = json.loads(Path(source, ADAPTER_CONFIG_NAME).read_bytes())["base_model_name_or_path"]
    if not base or locate(base) == source:
        raise ValueError(f"The adapter in {source} names no model. Set base_model_name_or_path in its config.")
    return base


def _with_adapter(model: PreTrainedModel, source: str) -> PreTrainedModel:
    if not Path(source, ADAPTER_SAFE_WEIGHTS_NAME).is_file():
        raise FileNotFoundError(f"{source} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Pickled weights are never read.")
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{source} holds a peft adapter. To read it: pip install peft")
    from peft import PeftModel

    with _reading("adapter", source):
        return PeftModel.from_pretrained(model, source).merge_and_unload()
