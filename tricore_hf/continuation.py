"""Continues one prompt as `model.generate` does, through the faster stream where that gives the same tokens."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from tricore_hf.cache_tricore import layer_state_shapes
from tricore_hf.inputs_tricore import pieces
from tricore_hf.sampling import unstreamable_setting
from tricore_hf.streaming import TriCoreStream

DEFAULT_NEW_TOKENS = 200
_KEPT_TOKENS = 2**12  # of a prompt in pieces, for penalties to look at
# A prompt this short is fed token by token, which spares a first run the seconds that the kernels take to compile.
_LONGEST_STEPPED_PROMPT = 32
_ACTIVATIONS_PER_CHANNEL = 16  # roughly, for one token in one block


def fits_a_stream(model: PreTrainedModel) -> bool:
    """Whether it is TriCore, with no beam search or the like in its generation config."""
    setting = unstreamable_setting(model.generation_config)
    return model.config.model_type == "tricore" and setting in (None, "num_return_sequences")


class Continuation:
    """The settings for continuing ids [1, T]: those given, then the checkpoint's, then Transformers' defaults.

    Args:
        ids: The prompt, whole or in pieces. A stream reads pieces at once, and keeps only their last tokens.
        samples: How many continuations to make, as one batch or as the best of a beam search.
        stream: One to go on from, which reads the prompt and the new tokens. The prompt may then be empty.
        changes: Fields of `GenerationConfig`. None changes nothing, and a temperature says whether to sample.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        ids: Tensor | Iterable[Tensor],
        samples: int | None = None,
        stream: TriCoreStream | None = None,
        **changes: Any,
    ) -> None:
        self.model, stored = model, model.generation_config
        self.stream = stream or (TriCoreStream(model) if fits_a_stream(model) else None)
        self.end_tokens = torch.tensor([] if stored.eos_token_id is None else stored.eos_token_id).flatten().tolist()
        self.ids = ids = (ids if isinstance(ids, Tensor) else self._unread(ids)).to(model.device)
        changes = {name: value for name, value in changes.items() if value is not None}
        if "temperature" in changes:
            changes["do_sample"] = changes["temperature"] != 0
        if not changes.get("do_sample", stored.do_sample):
            changes = {name: x for name, x in changes.items() if name not in ("temperature", "top_k", "top_p")}
        if "max_new_tokens" not in changes and (stored.max_new_tokens or not stored.max_length):
            room: int = getattr(model.config, "n_positions", sys.maxsize) - ids.shape[1]
            changes["max_new_tokens"] = max(1, min(stored.max_new_tokens or DEFAULT_NEW_TOKENS, room))
        elif "max_new_tokens" not in changes:
            read = ids.shape[1] + (self.stream.cache.seen_tokens if self.stream else 0)
            if read >= stored.max_length:
                raise ValueError(
                    f"The prompt fills this model's max_length, {stored.max_length}. Give --max_new_tokens."
                )
            changes["max_new_tokens"] = stored.max_length - read
        self.length: int = ids.shape[1] + changes["max_new_tokens"]

        self.samples: int = samples or stored.num_return_sequences or 1
        self.beams: int = 1 if self.stream else stored.num_beams or 1
        if 1 < self.beams < self.samples:
            raise ValueError(f"--samples must be at most {self.beams}, the number of beams that this model searches.")
        self._check_memory()
        self._changes = changes | {"num_return_sequences": self.samples if self.beams > 1 else 1}

    def _unread(self, prompt: Iterable[Tensor]) -> Tensor:
        ids = torch.zeros(1, 0, dtype=torch.long)
        if self.stream is None:
            return torch.cat([ids, *prompt], 1)
        for piece in prompt:
            if (ids := torch.cat([ids, piece], 1)).shape[1] > 2 * _KEPT_TOKENS:
                self.stream.feed(ids[:, :-_KEPT_TOKENS])
                ids = ids[:, -_KEPT_TOKENS:]
        return ids

    @property
    def can_be_streamed(self) -> bool:
        """Whether there is one row whose tokens are final as they come."""
        return self.samples == self.beams == 1

    def _check_memory(self) -> None:
        config, device = self.model.config, self.model.device
        if config.model_type == "tricore":
            state = sum(map(math.prod, layer_state_shapes(config, 1)))
            read_at_once = self.ids[:, pieces(self.samples, self.ids.shape[1] or 1, device)[0]].shape[1]
        else:
            state, read_at_once = self.length * config.hidden_size, self.ids.shape[1]
        numbers = 2 * config.num_hidden_layers * state + 4 * config.vocab_size + 2 * self.ids.shape[1]
        numbers += read_at_once * _ACTIVATIONS_PER_CHANNEL * config.hidden_size
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        if self.samples > (most := max(1, free // (4 * numbers))):
            raise ValueError(f"--samples {self.samples} would not fit in memory. Ask for at most {most} at a time.")

    def run(self, tokenizer: PreTrainedTokenizerBase, streamer: BaseStreamer | None = None) -> list[list[int]]:
        """Each sample's ids, from the start of `self.ids` to its end token."""
        ids = self.ids if self.beams > 1 else self.ids.expand(self.samples, -1)
        if self.stream is None:
            given = {"attention_mask": torch.ones_like(ids), "tokenizer": tokenizer, "streamer": streamer}
            sequences = self.model.generate(ids, **given, **self._changes, return_dict_in_generate=False)
            return _until_ends(sequences[:, : ids.shape[1]], iter(sequences[:, ids.shape[1] :].T), self.end_tokens)
        is_short = ids.is_cpu and ids.shape[1] <= _LONGEST_STEPPED_PROMPT
        for piece in ids[:1].split(1 if is_short else ids.shape[1], 1) if ids.shape[1] else ():
            self.stream.feed(piece)
        if self.samples > 1:
            self.stream.cache.batch_repeat_interleave(self.samples)
        stored = self.model.generation_config
        tokens = self.stream.generate(generation_config=stored, tokenizer=tokenizer, history=ids, **self._changes)
        return _until_ends(ids, tokens, self.end_tokens, streamer)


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
