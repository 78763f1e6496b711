"""State size and time per token against context length, at batch 1 in fp32, beside a cached GPT-2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GPT2Config, GPT2LMHeadModel

from evaluation.records import Row, provenance
from evaluation.timing import Call, time_together
from tricore_hf import TriCoreConfig, TriCoreForCausalLM, TriCoreStream
from tricore_hf.inputs_tricore import CACHE_NAME

CONTEXTS = (128, 512, 2048, *(2**power for power in range(13, 21)))
VOCAB_SIZE = 256


def profile_tricore(device: torch.device) -> TriCoreForCausalLM:
    config = TriCoreConfig(vocab_size=VOCAB_SIZE, hidden_size=128, num_heads=4, head_dim=32, max_loops=2)
    return TriCoreForCausalLM(config).to(device).eval()


def profile_gpt2(positions: int, device: torch.device) -> GPT2LMHeadModel:
    shape = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_inner": 256, "n_positions": positions}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=VOCAB_SIZE, activation_function="gelu_pytorch_tanh", **shape, **no_special_tokens)
    return GPT2LMHeadModel(config).to(device).eval()


class PreallocatedCache(Cache):
    """GPT-2's keys and values for `filled` random tokens, with room for more, so that no step copies them."""

    def __init__(self, config: GPT2Config, batch: int, filled: int, room: int, device: torch.device) -> None:
        super().__init__(layers=[])
        shape = (config.n_layer, 2, batch, config.n_head, filled + room, config.n_embd // config.n_head)
        self.buffer, self.filled, self.length = torch.randn(shape, device=device), filled, filled

    def rewound(self) -> dict[str, Cache]:
        """Forget what was added, and give the argument that passes this cache."""
        self.length = self.filled
        return {CACHE_NAME: self}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.buffer[layer_idx, ..., : self.length + 1, :]
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        self.length += layer_idx == len(self.buffer) - 1
        return all_keys, all_values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0


@torch.no_grad()
def measure(device: torch.device, contexts: tuple[int, ...], budget: float) -> list[Row]:
    torch.manual_seed(0)
    model, gpt2 = profile_tricore(device), profile_gpt2(max(contexts), device)
    reader, token, rows = TriCoreStream(model), torch.randint(VOCAB_SIZE, (1, 1), device=device), []
    for context in contexts:
        reader.feed(torch.randint(VOCAB_SIZE, (1, context - reader.cache.seen_tokens), device=device))
        keys_and_values = PreallocatedCache(gpt2.config, 1, context - 1, 1, device)
        stream = TriCoreStream(model, reader.cache.detach(), compile=True)
        calls: dict[str, Call] = {
            "tricore": partial(model.__call__, token, cache=reader.cache.detach()),
            "stream": partial(stream.feed, token),
            "gpt2": partial(lambda cache: gpt2(token, **cache.rewound()), keys_and_values),
        }
        sizes = {"tricore": reader.cache.nbytes, "stream": stream.cache.nbytes, "gpt2": keys_and_values.buffer.nbytes}
        for name, seconds in time_together(calls, device, budget, warm_up=5).items():
            rows.append({"model": name, "context": context, "bytes": sizes[name], **seconds, **provenance(device)})
    return rows
