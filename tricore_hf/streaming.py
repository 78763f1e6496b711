"""Feeding and decoding at a cost that does not depend on how much has been read."""

import torch
from torch import Tensor

from tricore_hf.cache_tricore import TriCoreCache
from tricore_hf.inputs_tricore import check_token_ids, pick_cache
from tricore_hf.modeling_tricore import TriCoreForCausalLM

# Tokens in one forward call, over all rows: enough to keep the device busy, few enough to bound the activations.
_PIECE_TOKENS = {"cpu": 2048, "cuda": 65536}


def _move_pads_left(ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """The state is the same wherever the pads stand, and the last position then holds each row's last token."""
    if attention_mask.shape != ids.shape:
        raise ValueError(f"attention_mask must have the shape {list(ids.shape)}, got {list(attention_mask.shape)}.")
    mask, order = (attention_mask.to(ids.device) != 0).to(torch.uint8).sort(dim=1, stable=True)
    return ids.gather(1, order), mask


class TriCoreStream:
    """Runs a model over input of any length with constant memory.

    Args:
        model: A `TriCoreForCausalLM`.
        cache: A state to continue from, which is updated as the stream is fed.
    """

    def __init__(self, model: TriCoreForCausalLM, cache: TriCoreCache | None = None) -> None:
        self.model = model
        self.cache = TriCoreCache() if cache is None else pick_cache(cache, None)

    @torch.no_grad()
    def feed(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Read ids [B, T], skipping those whose mask is 0, and return the logits [B, vocab] of the next token.

        A row that is masked throughout keeps its state, and its logits mean nothing.
        """
        check_token_ids(ids, self.model.config.vocab_size)
        if attention_mask is not None:
            ids, attention_mask = _move_pads_left(ids, attention_mask)
        device = self.model.device
        piece = max(64, _PIECE_TOKENS.get(device.type, 2048) // len(ids))
        for start in range(0, ids.shape[1], piece):
            span = slice(start, start + piece)
            mask = None if attention_mask is None else attention_mask[:, span]
            output = self.model(ids[:, span].to(device), mask, past_key_values=self.cache, logits_to_keep=1)
        return output.logits[:, 0]
