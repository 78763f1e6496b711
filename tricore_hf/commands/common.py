"""What several commands need: loading a checkpoint, reading a prompt and printing scores."""

from collections.abc import Mapping
from typing import Any

import torch
from jsonargparse import ArgumentParser
from safetensors import SafetensorError
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, has_file

_SHARES = ("accuracy", "floor", "confusion")


class Parser(ArgumentParser):
    """A parser whose boolean options also work bare: `--overwrite` means `--overwrite true`."""

    def add_argument(self, *names: Any, **settings: Any) -> Any:
        action = super().add_argument(*names, **settings)
        if settings.get("type") is bool:
            action.nargs, action.const = "?", "true"
        return action


def load_checkpoint(checkpoint: str) -> tuple[PreTrainedModel, Any]:
    """The model, on an accelerator if there is one, and its tokenizer. No code from the checkpoint is run."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    if not any(has_file(checkpoint, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        raise FileNotFoundError(
            f"{checkpoint} has no {SAFE_WEIGHTS_NAME}. Pickled weights, such as pytorch_model.bin, are never read."
        )
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint, config=config, trust_remote_code=False, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"The weights in {checkpoint} are truncated or damaged: {error}") from error
    if missing := report["missing_keys"]:  # Transformers would fill them with random values
        raise ValueError(f"The weights in {checkpoint} lack {', '.join(sorted(missing))}.")
    return model.to(device), AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)


def reads_programs(tokenizer: PreTrainedTokenizerBase) -> bool:
    return isinstance(tokenizer.backend_tokenizer.model, WordLevel)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tensor:
    """The prompt's ids [1, T]."""
    if reads_programs(tokenizer):
        vocabulary = tokenizer.get_vocab()
        for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(prompt):
            if word not in vocabulary:
                known = " ".join(x for x in sorted(vocabulary, key=vocabulary.__getitem__) if not x.startswith("<"))
                raise ValueError(f"This model does not know the word {word!r}. It knows: {known}")
    ids = tokenizer(prompt, split_special_tokens=True).input_ids
    if not ids:
        raise ValueError("The prompt is empty. The model needs at least one token to continue from.")
    return torch.tensor([ids])


def check_length(model: PreTrainedModel, length: int) -> None:
    """TriCore reads any length, but a baseline with position embeddings does not."""
    limit = getattr(model.config, "n_positions", length)
    if length > limit:
        raise ValueError(f"This {model.config.model_type} model reads at most {limit} tokens, and {length} are needed.")


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    return "\n".join(
        f"{name:<20}{value:.2%}" if name.endswith(_SHARES) else f"{name:<20}{value:.4f}"
        for name, value in metrics.items()
        if value is not None
    )
