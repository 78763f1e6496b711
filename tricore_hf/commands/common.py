"""What several commands need: loading a checkpoint, reading a prompt and printing scores."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from jsonargparse import ArgumentParser
from safetensors import SafetensorError
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, has_file

from tricore_hf.data.corpus import is_hub_name
from tricore_hf.train.interrupts import Interrupted
from tricore_hf.train.record import check_not_stopped

_SHARES = ("accuracy", "floor", "confusion")


class Parser(ArgumentParser):
    """A parser whose boolean options also work bare: `--overwrite` means `--overwrite true`."""

    def add_argument(self, *names: Any, **settings: Any) -> Any:
        action = super().add_argument(*names, **settings)
        if settings.get("type") is bool:
            action.nargs, action.const = "?", "true"
        return action


@contextmanager
def errors_as_messages(program: str) -> Iterator[None]:
    """End the process with one line, not a traceback, for the errors that a user can mend."""
    try:
        yield
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, ValueError, FloatingPointError, MemoryError, StrictDataclassError) as error:
        sys.exit(f"{program}: error: {error}")


def run_command(program: str, function: Callable[..., None], arguments: Sequence[str] | None = None) -> None:
    """Call a function with the options that its signature and docstring describe."""
    parser = Parser(prog=program)
    parser.add_function_arguments(function, as_positional=True)
    with errors_as_messages(program):
        function(**parser.parse_args(arguments))


def load_checkpoint(checkpoint: str) -> tuple[PreTrainedModel, Any]:
    """The model, on an accelerator if there is one, and its tokenizer. No code from the checkpoint is run."""
    check_not_stopped(checkpoint)
    if "/" in checkpoint and not (Path(checkpoint).exists() or is_hub_name(checkpoint)):
        raise FileNotFoundError(f"No such folder: {checkpoint}.")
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
