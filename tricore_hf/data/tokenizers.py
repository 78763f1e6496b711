"""Tokenizers that load without custom code."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tricore_hf.data.corpus.documents import is_hub_name
from tricore_hf.data.tasks.task import Task

END_OF_DOCUMENT = "<|tricore_end_of_document|>"
_SETTINGS = {"padding_side": "left", "model_input_names": ["input_ids", "attention_mask"]}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Ids 0 to 255 are the bytes of UTF-8 text. Id 256 ends documents and pads."""
    tokenizer = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END_OF_DOCUMENT, pad_token=END_OF_DOCUMENT, **_SETTINGS
    )


def is_byte_tokenizer(tokenizer: PreTrainedTokenizerFast) -> bool:
    return len(tokenizer) == 257 and tokenizer.eos_token == END_OF_DOCUMENT


def text_tokenizer(name: str | None) -> PreTrainedTokenizerFast:
    """A Hub or local tokenizer, or bytes. It encodes a prompt as training does, adding and cutting nothing."""
    if name is None:
        return byte_tokenizer()
    try:
        if not (Path(name).is_dir() or is_hub_name(name) or name == Path(name).name.removesuffix(".json")):
            raise OSError("it is neither a folder nor the name of a Hub model.")
        original = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"Cannot load the tokenizer {name}: {error}") from error
    if not isinstance(original, PreTrainedTokenizerFast):
        raise ValueError(f"The tokenizer {name} is written in Python, and does not say which text each token covers.")
    backend = original.backend_tokenizer
    backend.post_processor = None
    backend.no_truncation()
    backend.no_padding()
    special = {"pad_token": original.eos_token} | original.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, **_SETTINGS)


def task_tokenizer(task: Task) -> PreTrainedTokenizerFast:
    """Reads and writes programs such as `LET a1 = v2 ;`.

    The pad is an id that the grammar does not use, if there is one: `generate` hides every pad that it sees.
    """
    names = task.token_names()
    pad = "<pad>" if None in names else None
    if pad:
        names[names.index(None)] = pad
    tokenizer = Tokenizer(models.WordLevel({name or f"<unused{i}>": i for i, name in enumerate(names)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(Regex("[;=]"), "isolated")]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad, **_SETTINGS)
