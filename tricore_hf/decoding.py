"""Feeds a stream's single tokens in the fastest way that their device has."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tricore_hf.backends_tricore import logger
from tricore_hf.cache_tricore import LayerState, TriCoreCache
from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.decoding_tricore import DecodeStep, Step, Wiring, flatten, replayed_logits, unflatten
from tricore_hf.inputs_tricore import check_token_ids, moved_to

# By then a small model has spent about as long decoding as compiling takes, so waiting at most doubles its time.
COMPILE_AFTER_TOKENS = 20_000
GRAPH_AFTER_TOKENS = 16


def _matmul_as_sum(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _linear_as_sum(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.unsqueeze(-2) * weight).sum(-1)
    return product if bias is None else product + bias


def compile_step(model: nn.Module, ids: Tensor, state: Sequence[Tensor]) -> Step:
    """`DecodeStep` as GPU kernels for inputs like these. It shares the model's weights.

    The step is exported and handed to Inductor, because torch.compile's checks on each call would cost as much as a
    small model's arithmetic.
    """
    step = DecodeStep(model)
    program = torch.export.export(step, (ids, *state))
    # For one token, a library call per product costs more than the product. As sums they all fuse.
    as_sums: dict[Any, Callable[..., Tensor]] = {torch.ops.aten.matmul.default: _matmul_as_sum}
    if len(ids) == 1:
        as_sums[torch.ops.aten.linear.default] = _linear_as_sum
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of its own internals here
        program = program.run_decompositions(as_sums)

    held = dict(step.named_parameters(remove_duplicate=False)) | dict(step.named_buffers()) | program.constants
    weights = [held[spec.target].detach() for spec in program.graph_signature.input_specs if spec.target is not None]
    compiled = torch._inductor.compile(program.graph_module, [*weights, ids, *state])
    return lambda *inputs: compiled(*weights, *inputs)


class Decoder:
    """Feeds single tokens. A CPU replays them. A GPU makes plain calls at first, then a CUDA graph, and then compiles.

    Args:
        compile: False rules out the replay and compiling. True compiles for a GPU at the second token, and None after
            COMPILE_AFTER_TOKENS.
    """

    def __init__(self, model: PreTrainedModel, compile: bool | None) -> None:
        self._model, self._weight = model, next(model.parameters())
        self._compile_after = COMPILE_AFTER_TOKENS if compile is None else 1 if compile else None
        self._conditions: tuple[Any, ...] = ()
        self._tokens = 0  # fed under those conditions
        self._step: Step | None = None
        self._wiring: Wiring | None = None
        self._states: list[LayerState] | None = None

    def __call__(self, ids: Tensor, cache: TriCoreCache, unmasked: Tensor | None = None) -> Tensor:
        """Advance the cache by ids [B, 1], and return the logits [B, vocab]."""
        logits = None
        if self._weight.is_cuda:
            logits = self._graphed_logits(ids, cache) if unmasked is None else None
        elif self._compile_after is not None:
            logits = replayed_logits(self._model, ids, cache, unmasked)
        if logits is None:
            with torch.no_grad():
                ids = moved_to(self._weight.device, ids)
                logits = self._model(ids, attention_mask=unmasked, past_key_values=cache, return_dict=True).logits[:, 0]
        self._states = cache.states
        return logits

    def _graphed_logits(self, ids: Tensor, cache: TriCoreCache) -> Tensor | None:
        if not ids.is_cuda:  # on a GPU, the step's own assertion does this
            check_token_ids(ids, self._model.config.vocab_size)
        ids, autocast, wiring = (
            ids.to(self._weight.device).contiguous(),
            torch.is_autocast_enabled("cuda"),
            self._wiring,
        )
        conditions = (ids.shape, ids.dtype, self._weight.data_ptr(), self._model.training, autocast)
        if conditions != self._conditions or (wiring and (not wiring.is_unchanged() or wiring.has_hooks(self._model))):
            self._conditions, self._tokens, self._step, self._wiring = conditions, 0, None, None
        # A state that this decoder did not make goes through the model, which checks it and moves it to its device.
        if not self._tokens or autocast or cache.states is not self._states:
            self._tokens = self._tokens or 1
            return None
        if self._tokens in (self._compile_after, GRAPH_AFTER_TOKENS):
            self._speed_up(ids, flatten(cache.states))
        self._tokens += 1
        if self._step is None:
            return None
        logits, output, *state = self._step(ids, *flatten(cache.states))
        cache.advance(unflatten(state), 1, ids, None, output)
        return logits

    @torch.no_grad()
    def _speed_up(self, ids: Tensor, state: list[Tensor]) -> None:
        if (wiring := Wiring(self._model)).has_hooks(self._model):
            return
        step: Step | None = None
        if self._tokens == self._compile_after:
            try:
                step = compile_step(self._model, ids, state)
            except Exception as error:  # most often there is no compiler; whatever it is, decoding can go on
                logger.warning(f"TriCoreStream goes on without compiling, more slowly: {error}")
        if step is None and self._step is None:
            step = torch.no_grad()(DecodeStep(self._model))
        if step is not None:
            self._step, self._wiring = CudaGraphed(step), wiring
