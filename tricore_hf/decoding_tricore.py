"""One decoding step as a function of tensors, and its replay on a CPU or a GPU. All are the model's forward."""

import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .backends_tricore import backend_name, logger
from .cache_tricore import LayerState, TriCoreCache, layer_state_shapes
from .inputs_tricore import check_token_ids

MOST_REPLAYED_ROWS = 64  # on a CPU. With more, torch's own products outweigh the overhead of its calls
MOST_GRAPHS = 4  # for one model. Each holds the memory of its batch size.
Step = Callable[..., Sequence[Tensor]]
_OUR_FORWARD = "TriCoreForCausalLM.forward"
_RECORDING = threading.RLock()  # torch notes in a global whether a dispatch mode is active
_TENSORS_PER_LAYER = len(LayerState._fields)
_REPLAYED_DTYPES = (torch.float32, torch.bfloat16)


def flatten(states: Sequence[LayerState]) -> list[Tensor]:
    return list(chain.from_iterable(states))


def unflatten(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [tensors[i : i + _TENSORS_PER_LAYER] for i in range(0, len(tensors), _TENSORS_PER_LAYER)]


class DecodeStep(nn.Module):
    """(ids [B, 1], h, F and p of each layer) to (logits [B, vocab], the head's input [B, D], the new h, F and p)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        return self._read(ids, None, TriCoreCache(unflatten(state)))

    def masked(self, ids: Tensor, unmasked: Tensor, last_output: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """A masked row keeps its state, and repeats its last output."""
        cache = TriCoreCache(unflatten(state))
        cache.last_output = last_output
        return self._read(ids, unmasked, cache)

    def _read(self, ids: Tensor, unmasked: Tensor | None, cache: TriCoreCache) -> tuple[Tensor, ...]:
        logits = self.model(ids, attention_mask=unmasked, past_key_values=cache, return_dict=True).logits
        return logits[:, 0], cast(Tensor, cache.last_output), *flatten(cache.states)


class Wiring:
    """What a sped-up step has frozen of a model: its modules and their settings, and where its weights lie."""

    def __init__(self, model: Any) -> None:
        self._inner = list(model.modules())[1:]  # not the model itself, which holds this
        self.weights = [*model.parameters(), *model.buffers()]
        settings = [vars(model.config), *map(vars, self._inner)]
        # Such as peft's scales and active adapters. Hooks are counted instead, and the other private ones stay empty.
        parts = [x for y in settings for name, x in y.items() if type(x) in (dict, list) and (x or name[0] != "_")]
        classes = dict.fromkeys(map(type, model.modules()))
        self._watched = [model._modules, *settings, *parts, *map(vars, classes)]
        self._matrices = [x for x in self.weights if x.ndim > 1]  # another view of one may have the same address
        self._copies = [x.copy() for x in self._watched]
        self._layout = self._find_layout()
        self._hooks_made = -1

    def _find_layout(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self.weights),
            *map(Tensor.numel, self._matrices),
            *map(Tensor.is_contiguous, self._matrices),
        ]

    def is_unchanged(self) -> bool:
        """Cheap enough for every token, because containers compare their items by identity first."""
        try:
            return self._watched == self._copies and self._layout == self._find_layout()
        except (RuntimeError, ValueError):  # from comparing an array with its replacement
            return False

    def has_hooks(self, model: nn.Module) -> bool:
        """Hooks would stop being called. torch numbers them all, so they are searched for only after a new one."""
        if "forward" in vars(model):
            return True
        if self._hooks_made != RemovableHandle.next_id:
            modules = (model, *self._inner)
            is_hooked = any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in modules)
            if is_hooked or nn.modules.module._has_any_global_hook():
                return True
            self._hooks_made = RemovableHandle.next_id
        return False


class _Replays:
    """One model's recorded steps, by what they were recorded for. None for a failure. The model holds this."""

    def __init__(self, model: Any) -> None:
        self.wiring, self.config, self.dtype = Wiring(model), model.config, model.dtype
        self.model, self.kind, self.device = weakref.ref(model), type(model), model.device
        self.backbone = next(x for x in model.modules() if hasattr(x, "embed_tokens"))  # also under peft
        # Reading a config's field takes microseconds, so all that a token needs of it is worked out here.
        dtypes = (*_REPLAYED_DTYPES, torch.float16) if self.device.type == "cuda" else _REPLAYED_DTYPES
        # A subclass's own `forward` may read anything, and under `generate` it would be applied twice.
        is_ours = any(getattr(type(x).forward, "__qualname__", "") == _OUR_FORWARD for x in model.modules())
        self.is_possible = is_ours and self.dtype in dtypes and not (self.config.dropout and self.backbone.training)
        self.changes_itself = False
        self.vocab_size, self._shapes = self.config.vocab_size, dict[int, tuple[Any, ...]]()
        self.steps: dict[tuple[Any, ...], Step | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickle of it, gets None."""
        return type(None), ()

    def is_of(self, model: nn.Module) -> bool:
        is_same = self.model() is model and self.kind is type(model)
        return is_same and (self.changes_itself or self.wiring.is_unchanged())

    def checked_state(self, cache: TriCoreCache, rows: int) -> list[Tensor]:
        """Native code trusts its inputs' shapes, dtypes and strides."""
        if rows not in self._shapes:
            self._shapes[rows] = layer_state_shapes(self.config, rows) * self.config.num_hidden_layers
        shapes, state, device = self._shapes[rows], flatten(cache.states), self.device
        index = device.index if device.type == "cuda" else -1
        found = [x.shape for x in state if x.dtype is torch.float32 and x.get_device() == index and x.is_contiguous()]
        if tuple(found) == shapes and len(found) == len(state):
            return state
        cache.check_fits(self.config, rows)
        state = state or [torch.zeros(x, device=device) for x in shapes]
        return [x.to(device, torch.float32).contiguous() for x in state]

    def record(self, model: nn.Module, inputs: list[Tensor], is_masked: bool, compile: bool) -> Step | None:
        try:
            if inputs[0].is_cuda:
                from tricore_hf.gpu_step import GpuStep

                self.steps = dict(list(self.steps.items())[1 - MOST_GRAPHS :])
                alive = self.model
                return GpuStep(lambda: DecodeStep(cast(nn.Module, alive())), compile)
            from tricore_hf.kernels.replay import Replay

            plain = DecodeStep(model)
            with _RECORDING:
                step = Replay(plain.masked if is_masked else plain, inputs, self.wiring.weights)
            if not self.wiring.is_unchanged():
                self.changes_itself, self.is_possible = True, False
                raise RuntimeError("one of its modules changes when it is called")
            return step
        except MemoryError:
            raise
        except Exception as error:  # whatever it is, decoding can go on
            logger.warning(f"TriCore decodes without its fast step, because {error}.")
            return None


def _can_replay(ids: Tensor, unmasked: Tensor | None) -> bool:
    # Nothing may need to see each operation, or change what they do.
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or ids.shape[1] > 1:
        return False
    if ids.is_cuda:
        return unmasked is None and not (torch.is_autocast_enabled("cuda") or torch.cuda.is_current_stream_capturing())
    if not ids.is_cpu or len(ids) > MOST_REPLAYED_ROWS or torch.is_autocast_enabled("cpu"):
        return False
    is_plain = unmasked is None or (unmasked.shape, unmasked.dtype, unmasked.is_cpu) == (ids.shape, torch.bool, True)
    return is_plain and backend_name(ids.device) == "numba"


def replayed_logits(
    model: Any, ids: Tensor, cache: TriCoreCache, unmasked: Tensor | None = None, compile: bool = False
) -> Tensor | None:
    """Advance the cache by ids [B, 1] without gradients, and return the logits [B, vocab]. None if it cannot.

    `compile` is for a GPU.
    """
    if not _can_replay(ids, unmasked):
        return None
    if (known := vars(model).get("_replays")) is None or not known.is_of(model):
        if not all(x.device == ids.device and type(x) in (Tensor, nn.Parameter) for x in model.parameters()):
            return None
        known = vars(model)["_replays"] = _Replays(model)
    if not known.is_possible or ids.device != known.device or known.wiring.has_hooks(model):
        return None
    if ids.is_cpu:  # on a GPU, the step's own assertion does this
        check_token_ids(ids if unmasked is None else ids * unmasked, known.vocab_size)
    rows = ids.shape[0]
    inputs = [ids.contiguous(), *known.checked_state(cache, rows)]
    cache.bind(known.backbone)
    if unmasked is not None:
        earlier = torch.zeros_like(inputs[1])
        inputs[1:1] = unmasked.contiguous(), earlier if cache.last_output is None else earlier.copy_(cache.last_output)
    key = (rows, ids.dtype, unmasked is None, ids.is_cuda and compile)
    if (step := known.steps.get(key, False)) is False:
        step = known.record(model, inputs, unmasked is not None, compile)
        known.steps[key] = step
    if not callable(step):
        return None
    logits, output, *state = step(*inputs)
    if known.dtype != torch.float32:
        logits, output = logits.to(known.dtype), output.to(known.dtype)
    cache.advance(unflatten(state), 1, ids, unmasked, output)
    return logits
