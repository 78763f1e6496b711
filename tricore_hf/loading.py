"""Loads a model and its tokenizer by name, without running any code that comes with them."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, has_file

import tricore_hf.auto  # noqa: F401
from tricore_hf.data.corpus.locations import is_hub_name
from tricore_hf.devices import pick_device
from tricore_hf.pretrained import SHIPPED, pretrained_path
from tricore_hf.train.record import check_not_stopped


def locate(name: str) -> str:
    """What to give `from_pretrained` for a folder, a shipped checkpoint or a Hub name."""
    if (path := Path(name).expanduser()).exists():
        return str(path)
    return pretrained_path(name) if name in SHIPPED else name


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)


def load_model(checkpoint: str, device: str | None = None) -> tuple[PreTrainedModel, Any]:
    """The model, on the device that `pick_device` gives, and its tokenizer. No code from the checkpoint is run."""
    chosen = pick_device(device)
    return load_weights(checkpoint).to(chosen), load_tokenizer(checkpoint)


def load_weights(name: str, dtype: Any = "auto") -> PreTrainedModel:
    checkpoint = locate(name)
    check_not_stopped(checkpoint)
    if "/" in checkpoint and not (Path(checkpoint).exists() or is_hub_name(checkpoint)):
        raise FileNotFoundError(f"No such folder: {checkpoint}.")
    config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    if not any(has_file(checkpoint, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        raise FileNotFoundError(
            f"{checkpoint} has no {SAFE_WEIGHTS_NAME}. Pickled weights, such as pytorch_model.bin, are never read."
        )
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"The weights in {checkpoint} are truncated or damaged: {error}") from error
    if missing := report["missing_keys"]:  # Transformers would fill them with random values
        raise ValueError(f"The weights in {checkpoint} lack {', '.join(sorted(missing))}.")
    return model
