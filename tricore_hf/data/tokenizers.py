"""Tokenizers that load without custom code."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tricore_hf.data.corpus.locations import is_hub_name
from tricore_hf.data.tasks.task import Task

END_OF_DOCUMENT = "<|tricore_end_of_document|>"
PAD = "<|tricore_pad|>"
# Trainer miscounts the labels of left-padded rows, and TriCore generates from either kind.
_SETTINGS = {"padding_side": "right", "model_input_names": ["input_ids", "attention_mask"]}


def own_tokenizer(backend: Tokenizer) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_DOCUMENT, pad_token=PAD, **_SETTINGS)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Ids 0 to 254 are the bytes of UTF-8 text. Id 255, a byte that it never holds, pads. Id 256 ends documents."""
    symbols = bytes_to_unicode() | {0xFF: PAD}
    tokenizer = Tokenizer(models.BPE({symbol: byte for byte, symbol in symbols.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return own_tokenizer(tokenizer)


def vocabulary_size(tokenizer: PreTrainedTokenizerFast) -> int:
    """It reaches the highest id, since the ids may have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def is_byte_tokenizer(tokenizer: PreTrainedTokenizerFast) -> bool:
    return len(tokenizer) == 257 and tokenizer.eos_token == END_OF_DOCUMENT


def tokenizer_kind(tokenizer: PreTrainedTokenizerFast, learned_size: int | None) -> str:
    """For a run's record."""
    return "learned" if learned_size else "bytes" if is_byte_tokenizer(tokenizer) else "given"


def leading_tokens(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """The special tokens that it puts before a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded.input_ids[: [*encoded.special_tokens_mask, 0].index(0)]


def _with_pad_for_unused_byte(backend: Tokenizer) -> Tokenizer | None:
    """A copy whose id for the byte 0xFF is a pad, if it has such an id. No text's ids change, nor the model's size."""
    spec = json.loads(backend.to_str())
    model = spec["model"]
    symbol = bytes_to_unicode()[0xFF] if isinstance(backend.decoder, decoders.ByteLevel) else "<0xFF>"
    if model["type"] != "BPE" or symbol not in model["vocab"] or any(symbol in x for x in model["merges"]):
        return None
    model["vocab"][PAD] = model["vocab"].pop(symbol)
    return Tokenizer.from_str(json.dumps(spec))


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
    special = dict(original.special_tokens_map)
    if original.pad_token in (None, original.eos_token):  # collators never teach a pad, so it must not be the EOS
        if padded := _with_pad_for_unused_byte(backend):
            backend, special["pad_token"] = padded, PAD
        else:
            special["pad_token"] = original.unk_token or original.eos_token
    template = original.chat_template
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special, **_SETTINGS)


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
