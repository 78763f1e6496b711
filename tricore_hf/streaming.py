"""Feeding and decoding at a cost that does not depend on how much has been read."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tricore_hf.cache_tricore import LayerState, TriCoreCache
from tricore_hf.decoding import Decoder
from tricore_hf.inputs_tricore import (
    check_token_ids,
    check_token_shape,
    move_pads_left,
    moved_to,
    pick_cache,
    pieces,
    unmasked_positions,
)
from tricore_hf.modeling_tricore import TriCoreForCausalLM


class TriCoreStream:
    """Runs a model over input of any length with constant memory.

    Args:
        model: A `TriCoreForCausalLM`.
        cache: A state to continue from, which is updated as the stream is fed.
        compile: Whether to compile the step for single tokens. By default, once enough have been fed to repay it.
    """

    def __init__(
        self, model: TriCoreForCausalLM, cache: TriCoreCache | None = None, compile: bool | None = None
    ) -> None:
        self.model = model
        self.cache = TriCoreCache() if cache is None else pick_cache(cache, None)
        self._decoder = Decoder(model, compile)
        self._logits: Tensor | None = None
        self._states_at_logits: list[LayerState] | None = None

    @property
    def logits(self) -> Tensor | None:
        """What `feed` last returned, unless the cache has been changed or replaced since."""
        return self._logits if self.cache.states is self._states_at_logits else None

    def feed(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Read ids [B, T], skipping those whose mask is 0, and return the logits [B, vocab] of the next token.

        A row that is masked throughout keeps its state and its logits, which mean nothing if it has none yet.
        """
        check_token_shape(ids)
        unmasked = self.cache.without_filler(ids, unmasked_positions(attention_mask, ids))
        if unmasked is None and ids.shape[1] == 1:
            logits = self._decoder(ids, self.cache)
        else:
            earlier = self.logits
            logits = self._read(ids, unmasked)
            if unmasked is not None and earlier is not None:
                logits = torch.where(unmasked.to(logits.device).any(1, keepdim=True), logits, earlier)
        self._logits, self._states_at_logits = logits, self.cache.states
        return logits

    @torch.no_grad()
    def _read(self, ids: Tensor, unmasked: Tensor | None) -> Tensor:
        if unmasked is not None:
            ids, unmasked = move_pads_left(ids * unmasked, unmasked)
        check_token_ids(ids, self.model.config.vocab_size)
        device = self.model.device
        for span in pieces(len(ids), ids.shape[1], device):
            mask = None if unmasked is None else unmasked[:, span]
            output = self.model(moved_to(device, ids[:, span]), mask, past_key_values=self.cache, logits_to_keep=1)
        return output.logits[:, 0]

    def generate(
        self, max_new_tokens: int, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None
    ) -> Iterator[Tensor]:
        """Sample tokens [B] one at a time after what has been fed. Temperature 0 takes the likeliest.

        The stream has read each token by the time it is yielded, so the loop can stop anywhere and go on later.
        """
        self._require_logits()
        if max_new_tokens < 0 or temperature < 0:
            raise ValueError(f"max_new_tokens and temperature must be at least 0: {max_new_tokens}, {temperature}.")
        samples = temperature > 1e-6  # dividing by less would overflow, and could only pick the likeliest
        warpers = [TemperatureLogitsWarper(float(temperature))] if samples else []
        warpers += [] if top_k is None else [TopKLogitsWarper(top_k)]
        warpers += [] if top_p is None else [TopPLogitsWarper(top_p)]

        def next_tokens() -> Tensor:
            scores = self._require_logits().float()
            for warper in warpers:
                scores = warper(None, scores)
            tokens = torch.multinomial(scores.softmax(-1), 1) if samples else scores.argmax(-1, keepdim=True)
            self.feed(tokens)
            return tokens[:, 0]

        return (next_tokens() for _ in range(max_new_tokens))

    def _require_logits(self) -> Tensor:
        if (logits := self.logits) is None:
            raise ValueError(
                "Feed the stream at least one token before generating, and again after changing its cache."
            )
        return logits
