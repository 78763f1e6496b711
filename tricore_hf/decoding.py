"""Feeds a stream's single tokens in the fastest way that their device has."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tricore_hf.cache_tricore import TriCoreCache
from tricore_hf.decoding_tricore import replayed_logits
from tricore_hf.inputs_tricore import check_token_ids, moved_to


class Decoder:
    """Feeds single tokens through the model's fast step, or else through plain calls.

    Args:
        compile: False asks for plain calls, and True for a compiled step on a GPU.
    """

    def __init__(self, model: PreTrainedModel, compile: bool | None) -> None:
        self._model, self._weight = model, next(model.parameters())
        self._compile = compile

    def __call__(self, ids: Tensor, cache: TriCoreCache, unmasked: Tensor | None = None) -> Tensor:
        """Advance the cache by ids [B, 1], and return the logits [B, vocab]."""
        if ids.is_cpu and self._weight.is_cuda:  # a GPU could only assert this, which ends its process's work
            check_token_ids(ids if unmasked is None else ids * unmasked.cpu(), self._model.config.vocab_size)
        ids, logits = moved_to(self._weight.device, ids), None
        if self._compile is not False:
            logits = replayed_logits(self._model, ids, cache, unmasked, bool(self._compile))
        if logits is None:
            with torch.no_grad():
                logits = self._model(ids, attention_mask=unmasked, past_key_values=cache, return_dict=True).logits[:, 0]
        return logits
