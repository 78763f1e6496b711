"""One decoding step as a function of tensors, for compilers, CUDA graphs and exporters. It is the model's forward."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from tricore_hf.backends_tricore import logger
from tricore_hf.cache_tricore import LayerState, TriCoreCache
from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.inputs_tricore import check_token_ids, moved_to

# By then a small model has spent about as long decoding as compiling takes, so waiting at most doubles its time.
COMPILE_AFTER_TOKENS = 20_000
GRAPH_AFTER_TOKENS = 16

Step = Callable[..., Sequence[Tensor]]
_TENSORS_PER_LAYER = len(LayerState._fields)


def flatten(states: Sequence[LayerState]) -> list[Tensor]:
    return [tensor for state in states for tensor in state]


def unflatten(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [tensors[i : i + _TENSORS_PER_LAYER] for i in range(0, len(tensors), _TENSORS_PER_LAYER)]


class DecodeStep(nn.Module):
    """(ids [B, 1], h, F and p of each layer) to (logits [B, vocab], the head's input [B, D], the new h, F and p)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        cache = TriCoreCache(unflatten(state))
        logits = self.model(ids, past_key_values=cache, return_dict=True).logits
        return logits[:, 0], cast(Tensor, cache.last_output), *flatten(cache.states)


def _matmul_as_sum(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _linear_as_sum(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.unsqueeze(-2) * weight).sum(-1)
    return product if bias is None else product + bias


def compile_step(model: nn.Module, ids: Tensor, state: Sequence[Tensor]) -> Step:
    """`DecodeStep` as native code for inputs like these. It shares the model's weights.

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
    options: dict[str, Any] = {"cpp_wrapper": True} if ids.is_cpu else {}
    compiled = torch._inductor.compile(program.graph_module, [*weights, ids, *state], options)
    return lambda *inputs: compiled(*weights, *inputs)


class _Wiring:
    """What a sped-up step has frozen: a model's modules, parameters and active peft adapters, and its lack of hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._members = [members for x in self._modules for members in (x._modules, x._parameters) if members]
        self._copies = [dict(members) for members in self._members]
        self._tuner = next((x for x in self._modules if hasattr(x, "merged_adapters")), None)
        self._adapters, self._hooks_made = self._adapter_state(), RemovableHandle.next_id

    def _adapter_state(self) -> Any:
        x: Any = self._tuner
        return None if x is None else (x.disable_adapters, [*x.active_adapters], [*x.merged_adapters])

    def has_hooks(self) -> bool:
        return any(x._forward_hooks or x._forward_pre_hooks or hasattr(x, "_hf_hook") for x in self._modules)

    def is_unchanged(self) -> bool:
        """Cheap enough for every token: dicts compare their values by identity first, and torch counts all hooks."""
        if self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            if self.has_hooks():
                return False
        try:
            return self._members == self._copies and self._adapter_state() == self._adapters
        except RuntimeError:  # from comparing a parameter with its replacement
            return False


class Decoder:
    """Feeds single tokens: through plain calls at first, then as a CUDA graph on a GPU, and at length compiled.

    Args:
        compile: True compiles at the second token, False never, and None after COMPILE_AFTER_TOKENS.
    """

    def __init__(self, model: PreTrainedModel, compile: bool | None) -> None:
        self._model, self._vocab_size = model, model.config.vocab_size
        self._compile_after = COMPILE_AFTER_TOKENS if compile is None else 1 if compile else None
        self._weight = next(model.parameters())
        self._conditions: tuple[Any, ...] = ()
        self._tokens = 0  # fed under those conditions
        self._step: Step | None = None
        self._wiring: _Wiring | None = None
        self._states: list[LayerState] | None = None

    def __call__(self, ids: Tensor, cache: TriCoreCache) -> Tensor:
        """Advance the cache by ids [B, 1], and return the logits [B, vocab]."""
        if not ids.is_cuda:  # on a GPU, the step's own assertion does this
            check_token_ids(ids, self._vocab_size)
        if not (ids.is_cpu and self._weight.is_cpu):
            ids = moved_to(self._weight.device, ids)
        ids, autocast = ids.contiguous(), torch.is_autocast_enabled("cpu" if ids.is_cpu else ids.device.type)
        conditions = (ids.shape, ids.dtype, self._weight.data_ptr(), self._model.training, autocast)
        if conditions != self._conditions or not (self._wiring is None or self._wiring.is_unchanged()):
            self._conditions, self._tokens, self._step, self._wiring = conditions, 0, None, None
        if self._tokens and not autocast and cache.states is self._states:
            if self._tokens in (self._compile_after, GRAPH_AFTER_TOKENS):
                self._speed_up(ids, flatten(cache.states))
            self._tokens += 1
            if self._step is not None:
                logits, output, *state = self._step(ids, *flatten(cache.states))
                cache.advance(unflatten(state), 1, ids, None, output)
                self._states = cache.states
                return logits
        # Also for a state that this decoder did not make: the model checks it, and moves it to its device and dtype.
        with torch.no_grad():
            logits = self._model(ids, past_key_values=cache, return_dict=True).logits[:, 0]
        self._tokens, self._states = self._tokens or 1, cache.states
        return logits

    @torch.no_grad()
    def _speed_up(self, ids: Tensor, state: list[Tensor]) -> None:
        if (wiring := _Wiring(self._model)).has_hooks():
            return  # hooks would stop being called
        step: Step | None = None
        if self._tokens == self._compile_after:
            try:
                step = compile_step(self._model, ids, state)
            except Exception as error:  # most often there is no C++ compiler; whatever it is, decoding can go on
                logger.warning(f"TriCoreStream goes on without compiling, more slowly: {error}")
        if step is None and self._step is None and ids.is_cuda:
            step = torch.no_grad()(DecodeStep(self._model))
        if step is not None:
            self._step, self._wiring = CudaGraphed(step) if ids.is_cuda else step, wiring
