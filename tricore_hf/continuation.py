"""Continues one prompt as `model.generate` does, through the faster stream where that gives the same tokens."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from tricore_hf.cache_tricore import TriCoreCache, layer_state_shapes
from tricore_hf.inputs_tricore import pieces
from tricore_hf.streaming import TriCoreStream

DEFAULT_NEW_TOKENS = 200
# The settings that a stream implements, and those that change no token. Any other leaves the work to `generate`.
_STREAM_SETTINGS = {
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "eos_token_id", "num_return_sequences"),
    *("bos_token_id", "pad_token_id", "use_cache", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}
_KEPT_TOKENS = 2**12  # shorter pieces are joined
_ACTIVATIONS_PER_CHANNEL = 16  # roughly, for one token in one block


class Continuation:
    """The settings for continuing ids [1, T]: those given, then the checkpoint's, then Transformers' defaults.

    Args:
        ids: The prompt, whole or in pieces. A stream reads all pieces but the last at once, and does not keep them.
        samples: How many continuations to make, as one batch or as the best of a beam search.
        changes: Fields of `GenerationConfig`. None changes nothing, and a temperature says whether to sample.
    """

    def __init__(
        self, model: PreTrainedModel, ids: Tensor | Iterable[Tensor], samples: int | None = None, **changes: Any
    ) -> None:
        self.model, stored, self._cache = model, model.generation_config, TriCoreCache()
        self._streams = model.config.model_type == "tricore" and stored.to_diff_dict().keys() <= _STREAM_SETTINGS
        self.ids = ids = (ids if isinstance(ids, Tensor) else self._unread(iter(ids))).to(model.device)
        changes = {name: value for name, value in changes.items() if value is not None}
        if "temperature" in changes:
            changes["do_sample"] = changes["temperature"] != 0
        if not changes.get("do_sample", stored.do_sample):
            changes = {name: x for name, x in changes.items() if name not in ("temperature", "top_k", "top_p")}
        if "max_new_tokens" not in changes and (stored.max_new_tokens or not stored.max_length):
            room: int = getattr(model.config, "n_positions", sys.maxsize) - ids.shape[1]
            changes["max_new_tokens"] = max(1, min(stored.max_new_tokens or DEFAULT_NEW_TOKENS, room))
        self.length: int = (
            ids.shape[1] + changes["max_new_tokens"] if "max_new_tokens" in changes else stored.max_length
        )

        self.samples: int = samples or stored.num_return_sequences or 1
        self.beams: int = stored.num_beams or 1
        if 1 < self.beams < self.samples:
            raise ValueError(f"--samples must be at most {self.beams}, the number of beams that this model searches.")
        self._check_memory()
        self._changes = changes | {"num_return_sequences": self.samples if self.beams > 1 else 1}

    def _unread(self, prompt: Iterator[Tensor]) -> Tensor:
        if not self._streams:
            return torch.cat(list(prompt), 1)
        stream, last = TriCoreStream(self.model, self._cache), next(prompt)
        for piece in prompt:
            if last.shape[1] < _KEPT_TOKENS:
                last = torch.cat([last, piece], 1)
            else:
                stream.feed(last)
                last = piece
        return last

    @property
    def can_be_streamed(self) -> bool:
        """Whether there is one row whose tokens are final as they come."""
        return self.samples == self.beams == 1

    def _check_memory(self) -> None:
        config, device = self.model.config, self.model.device
        if config.model_type == "tricore":
            state = sum(map(math.prod, layer_state_shapes(config, 1)))
            read_at_once = self.ids[:, pieces(self.samples, self.ids.shape[1], device)[0]].shape[1]
        else:
            state, read_at_once = self.length * config.hidden_size, self.ids.shape[1]
        numbers = 2 * config.num_hidden_layers * state + 4 * config.vocab_size + 2 * self.ids.shape[1]
        numbers += read_at_once * _ACTIVATIONS_PER_CHANNEL * config.hidden_size
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        if self.samples > (most := max(1, free // (4 * numbers))):
            raise ValueError(f"--samples {self.samples} would not fit in memory. Ask for at most {most} at a time.")

    def run(
        self, tokenizer: PreTrainedTokenizerBase, streamer: BaseStreamer | None = None, compile: bool | None = None
    ) -> list[list[int]]:
        """Each sample's ids, from the start of `self.ids` to its end token."""
        model, ids = self.model, self.ids if self.beams > 1 else self.ids.expand(self.samples, -1)
        settings: GenerationConfig = model._prepare_generation_config(None, **self._changes)[0]
        ends = torch.tensor([] if settings.eos_token_id is None else settings.eos_token_id).flatten().tolist()
        if self._streams:
            stream = TriCoreStream(model, self._cache.detach(), compile=compile)
            stream.cache.batch_repeat_interleave(self.samples)
            stream.feed(ids)
            temperature, top_p = settings.temperature if settings.do_sample else 0, settings.top_p
            tokens = stream.generate(
                settings.max_new_tokens, temperature, settings.top_k or None, None if top_p == 1 else top_p
            )
            return _until_ends(ids, tokens, ends, streamer)
        given = {"attention_mask": torch.ones_like(ids), "tokenizer": tokenizer, "streamer": streamer}
        sequences = model.generate(ids, **given, **self._changes, return_dict_in_generate=False)
        return _until_ends(sequences[:, : ids.shape[1]], iter(sequences[:, ids.shape[1] :].T), ends)


def _until_ends(
    ids: Tensor, tokens: Iterator[Tensor], ends: list[int], streamer: BaseStreamer | None = None
) -> list[list[int]]:
    rows, open_rows = ids.tolist(), list(range(len(ids)))
    if streamer is not None:
        streamer.put(ids.cpu())
    for column in tokens:
        chosen = column.tolist()
        for row in open_rows:
            rows[row].append(chosen[row])
        if streamer is not None:
            streamer.put(column.cpu())
        if not (open_rows := [row for row in open_rows if chosen[row] not in ends]):
            break
    if streamer is not None:
        streamer.end()
    return rows
