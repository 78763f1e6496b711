"""Feeding and decoding at a cost that does not depend on how much has been read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, PreTrainedTokenizerBase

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
from tricore_hf.quantisation import Precision, quantized
from tricore_hf.sampling import Sampler, stream_settings

_LOGITS_AT_ONCE = 2**17  # on a CPU, so that the softmax's output stays in the processor's cache


class TriCoreStream:
    """Runs a model over input of any length with constant memory.

    Args:
        model: A `TriCoreForCausalLM`.
        cache: A state to continue from, which is updated as the stream is fed.
        compile: False feeds single tokens through plain calls of the model. On a GPU, True compiles their step.
        quantize: "int8" or "int4" runs a copy of the model whose large matrices are rounded to that many bits.

    Attributes:
        notes: Anything that JSON can hold, which is saved and loaded with the stream.
        ended: Which rows [B] have met an end token or a stop string in the latest `generate`.
    """

    def __init__(
        self,
        model: TriCoreForCausalLM,
        cache: TriCoreCache | None = None,
        compile: bool | None = None,
        quantize: Precision | None = None,
    ) -> None:
        if model.config.model_type != "tricore":
            raise ValueError(f"Only TriCore has a state of fixed size, and this model is {model.config.model_type}.")
        self.model = model = model if quantize is None else quantized(model, quantize)
        self.notes: dict[str, Any] = {}
        self.ended: Tensor | None = None
        self.cache = TriCoreCache() if cache is None else pick_cache(cache, None)
        self._decoder = Decoder(model, compile)
        self._logits: Tensor | None = None
        self._states_at_logits: list[LayerState] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and the notes as one file, which `TriCoreCache.load` also reads."""
        self.cache.save(path, self.notes, self._logits if self.cache.states is self._states_at_logits else None)

    @classmethod
    def load(
        cls,
        model: TriCoreForCausalLM,
        path: str | os.PathLike[str],
        compile: bool | None = None,
        check_weights: bool = True,
        quantize: Precision | None = None,
    ) -> Self:
        """A stream that goes on where the saved one stood. A state that other weights made is refused."""
        cache, notes, saved = TriCoreCache.load_with_extras(path, check_weights)
        stream = cls(model, cache, compile, quantize)
        stream.notes = notes
        stream._check_cache()
        # The head alone rounds otherwise than a whole step did. Logits that differ by more are another head's.
        if (
            saved is not None
            and (own := stream.logits) is not None
            and (saved.shape, saved.dtype) == (own.shape, own.dtype)
        ):
            saved = saved.to(own.device)
            if (saved - own).abs().max() <= torch.finfo(own.dtype).eps ** 0.5 * own.abs().max():
                stream._logits = saved
        return stream

    def _check_cache(self) -> None:
        self.cache.check_fits(self.model.config, self.cache.batch_size)
        self.cache.bind(next(x for x in self.model.modules() if hasattr(x, "embed_tokens")))  # also under peft

    @property
    def logits(self) -> Tensor | None:
        """The next token's logits [B, vocab], or None before the first. They mean nothing for a row without tokens."""
        if self.cache.states is not self._states_at_logits:
            self._logits = None
            if (output := self.cache.last_output) is not None:
                self._check_cache()
                with torch.no_grad():
                    features = moved_to(self.model.device, output).to(self.model.dtype)
                    self._logits = self.model.get_output_embeddings()(features[:, None])[:, 0]
            self._states_at_logits = self.cache.states
        return self._logits

    def _rows_with_logits(self) -> Tensor:
        if self.cache.last_output is None:
            return torch.tensor([self.logits is not None], device="cpu")
        return self.cache.rows_with_output

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = self.cache.snapshot()
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self.cache.restore(before)
            raise

    def feed(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Read ids [B, T], skipping those whose mask is 0, and return the logits [B, vocab] of the next token.

        A row that is masked throughout keeps its state and its logits, which mean nothing if it has none yet.
        """
        unmasked = self._unmasked(ids, attention_mask)
        if unmasked is None and ids.shape[1] == 1:
            logits = self._decoder(ids, self.cache)
        else:
            earlier = None if unmasked is None else self.logits
            with self._all_or_nothing():
                logits = self._read(ids, unmasked)
            if unmasked is not None and earlier is not None:
                logits = torch.where(unmasked.to(logits.device).any(1, keepdim=True), logits, earlier)
        self._logits, self._states_at_logits = logits, self.cache.states
        return logits

    def _unmasked(self, ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        check_token_shape(ids)
        if self.cache.filler is not None:
            self.cache.check_fits(self.model.config, len(ids))
        return self.cache.without_filler(ids, unmasked_positions(attention_mask, ids))

    def _read(self, ids: Tensor, unmasked: Tensor | None) -> Tensor:
        if ids.shape[1] == 1:
            return self._decoder(ids, self.cache, unmasked)
        if unmasked is not None:
            ids, unmasked = move_pads_left(ids * unmasked, unmasked)
        check_token_ids(ids, self.model.config.vocab_size)
        device = self.model.device
        for span in pieces(len(ids), ids.shape[1], device):
            mask = None if unmasked is None else unmasked[:, span]
            output = self.model(moved_to(device, ids[:, span]), mask, past_key_values=self.cache, logits_to_keep=1)
        return output.logits[:, 0]

    def score(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Read ids [B, T] as `feed` does, and return each one's natural log-probability [B, T], given all before it.

        Pads get NaN, and so does a row's very first token, which nothing predicts.
        """
        unmasked = self._unmasked(ids, attention_mask)
        ids = ids if unmasked is None else ids * unmasked
        check_token_ids(ids, self.model.config.vocab_size)
        self.cache.check_fits(self.model.config, len(ids))
        device, earlier = self.model.device, self.logits
        new_rows = ~self._rows_with_logits().to(ids.device).expand(len(ids))
        exact = torch.promote_types(self.model.dtype, torch.float32)
        scores = torch.zeros(ids.shape, dtype=exact, device=ids.device)
        with self._all_or_nothing():
            for span in pieces(len(ids), ids.shape[1], device):
                piece, mask = moved_to(device, ids[:, span]), None if unmasked is None else unmasked[:, span]
                # A pad repeats the logits before it, so each token is predicted at the position before its own.
                logits = self.model(piece, mask, past_key_values=self.cache).logits
                if earlier is not None:
                    scores[:, span.start] = _log_probabilities(earlier, piece[:, 0], exact)
                scores[:, span][:, 1:] = _log_probabilities(logits, piece.roll(-1, 1), exact)[:, :-1]
                earlier = logits[:, -1].clone()
        if self.cache.last_output is None:  # the code that an older checkpoint carries does not keep it
            self._logits, self._states_at_logits = earlier, self.cache.states
        if unmasked is None:
            scores[new_rows, 0] = torch.nan
        else:
            scores[new_rows, unmasked.to(torch.uint8).argmax(1)[new_rows]] = torch.nan
            scores.masked_fill_(~unmasked, torch.nan)
        return scores

    def generate(
        self,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        history: Tensor | None = None,
        **settings: Any,
    ) -> Iterator[Tensor]:
        """Yield tokens [B] one at a time after what has been fed, until every row has ended or the length is reached.

        The stream has read each token by the time it is yielded, so the loop can stop anywhere and go on later. A row
        that has ended reads no more, and yields the pad token.

        Args:
            generation_config: The settings to start from, such as `model.generation_config`. Without it, tokens are
                sampled from the model's whole distribution, and only the model's end and pad tokens are taken over.
            tokenizer: Needed for `stop_strings`.
            history: The ids [B, T] before the new tokens, for penalties and stop strings to look at. They are not
                read. A state keeps no ids, so without them those settings see only this call's tokens.
            settings: Any other fields of `GenerationConfig`. Temperature 0 takes the likeliest token.
        """
        named = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        config = stream_settings(
            self.model, generation_config, settings | {k: x for k, x in named.items() if x is not None}
        )
        sampler = Sampler(self.model, config, self._require_logits(), history, tokenizer)
        if not self._rows_with_logits().all():
            raise ValueError("Feed every row at least one token before generating.")
        self.ended, self.cache.filler = sampler.ended, None

        def tokens() -> Iterator[Tensor]:
            for _ in range(config.max_new_tokens):
                chosen, mask = sampler.choose(self._require_logits())
                self.feed(chosen, mask)
                self.ended = sampler.ended
                yield chosen[:, 0]
                if sampler.is_finished:
                    return

        return tokens()

    def _require_logits(self) -> Tensor:
        if (logits := self.logits) is None:
            raise ValueError("Feed the stream at least one token before generating.")
        return logits


def _log_probabilities(logits: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[-1]) if logits.is_cpu else ids.numel()
    blocks = zip(
        logits.flatten(0, -2).split(rows), ids.to(logits.device).reshape(-1, 1).long().split(rows), strict=True
    )
    return torch.cat([functional.log_softmax(x, -1, dtype=dtype).gather(1, chosen) for x, chosen in blocks]).view(
        ids.shape
    )
