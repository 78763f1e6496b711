"""Notes, while a function runs, what ATen does to which memory."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tricore_hf.kernels.replay.lowering import LOWERINGS
from tricore_hf.kernels.replay.program import Buffer, Program, UnsupportedError, View, constant

# These look only at their argument's shape, or take a tensor that has just been made from Python's numbers.
_MAKE_CONSTANTS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "lift_fresh"}
_CONSTANT = object()


class _Place(NamedTuple):
    """Where a storage's first element will be."""

    buffer: Buffer
    offset: int = 0


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [x for value in values for x in _tensors(value)] if isinstance(values, list | tuple) else []


class Tracing(TorchDispatchMode):
    """Makes the model take the plain operations that it takes while it is recorded."""

    traces_tricore = True  # for `ops_tricore.is_traced`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing Dynamo takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class Recorder(Tracing):
    """Views need no instructions, because a tensor's own offset and strides say where in its storage it lies.

    What follows from neither the inputs nor the weights is a constant. What cannot be lowered is an error only if an
    output depends on it.
    """

    def __init__(self, program: Program, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.program, self.inputs = program, [Buffer(x.numel(), x.dtype) for x in inputs]
        # Each storage's place, or _CONSTANT, or the reason that it has neither.
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()
        for x in weights:
            self._known[x.untyped_storage()] = _Place(Buffer(dtype=x.dtype, address=x.untyped_storage().data_ptr()))
        for x, buffer in zip(inputs, self.inputs, strict=True):
            self._known[x.untyped_storage()] = _Place(buffer)

    def view(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [self.view(y) for y in x] if isinstance(x, list | tuple) else x
        place = self._known.get(x.untyped_storage(), "it reads a tensor that is neither an input nor a weight")
        if place is _CONSTANT:
            return constant(x)
        if isinstance(place, str):
            raise UnsupportedError(place)
        return View(place.buffer, place.offset + x.storage_offset(), x.shape, x.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        if name.startswith("_assert"):  # the caller checks its inputs
            return None
        result = func(*args, **kwargs)
        given, made = ([x.untyped_storage() for x in _tensors(y)] for y in ([*args, *kwargs.values()], result))
        is_constant = name in _MAKE_CONSTANTS or all(self._known.get(x) is _CONSTANT for x in given)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnsupportedError(f"{name} is random")
        if is_constant:
            self._known.update(dict.fromkeys(made, f"{name} has no values" if "empty" in name else _CONSTANT))
        elif not made or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags):
            raise UnsupportedError(f"{name} reads or changes a tensor's values")
        elif made[0] not in given:
            self._known.update(dict.fromkeys(made[1:], f"{name} has a second result"))
            self._known[made[0]] = self._lowered(name, args, kwargs, _tensors(result)[0])
        return result

    def _lowered(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> _Place | str:
        if name == "bitwise_not" and result.dtype == torch.bool:
            name = "logical_not"
        is_rounded = result.dtype != torch.bool and not result.is_floating_point() and name == "_to_copy"
        if name not in LOWERINGS or (is_rounded and args[0].is_floating_point()):
            return f"{name} has no lowering"
        try:
            view = LOWERINGS[name](self.program, *self.view(args), **kwargs)
            if not view.has_strides(result.stride()):
                out = View(Buffer(result.numel()), 0, result.shape, result.stride())
                view = self.program.map("copy", view, out=out)
        except UnsupportedError as error:
            return str(error)
        except (TypeError, ValueError) as error:  # an overload with other arguments
            return f"{name} has no lowering for these arguments ({error})"
        return _Place(view.buffer, view.offset)
