"""Turns a backend's kernels into torch custom ops, so that autograd and torch.compile can use them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from transformers.utils import logging

from tricore_hf.ops_tricore import TORCH_OPERATORS, Operators

logger = logging.get_logger("transformers.tricore")

# The backends whose kernels could not be built or launched in this process, and which `auto` has given up.
FAILED: set[str] = set()


@dataclass(frozen=True)
class Kernel:
    """One operator's launchers. They get contiguous tensors, with `arguments` as in `ops_tricore`.

    forward(*arguments, *outputs, *extras) fills the outputs and the extras.
    backward(*arguments, *outputs, *extras, *output_grads, *input_grads) fills every input gradient.
    allocate_extras(*arguments) makes the `extra_count` empty tensors that forward hands to backward.
    """

    forward: Callable[..., None]
    backward: Callable[..., None]
    allocate_extras: Callable[..., Sequence[Tensor]] = lambda *_: ()
    extra_count: int = 0


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _surprise_outputs(inputs: Tensor, decay: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, ...]:
    batch, length, _pair, width = inputs.shape
    return state.new_empty(batch, length, width), state.new_empty(batch, length), _empty_like(state)


def _trace_outputs(addresses: Tensor, gate: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shape = (*gate.shape, state.shape[-1])
    return *(addresses.new_empty(shape) for _ in range(3)), _empty_like(state)


def _memory_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    values, state = arguments[1], arguments[7]
    return _empty_like(values), _empty_like(state)


def _contiguous(arguments: Sequence[Any]) -> list[Any]:
    return [x.contiguous() if isinstance(x, Tensor) else x for x in arguments]


def _is_observed(tensor: Tensor) -> bool:
    """Whether a compiler, a tracer, a mode or a tensor subclass needs to see the call."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or (torch.is_grad_enabled() and torch.overrides.has_torch_function((tensor,)))
        or not torch._C._has_storage(tensor)  # a batch of gradients
    )


def _is_transformed() -> bool:
    """Under `torch.func` or forward-mode autograd, a custom op would silently count as a constant."""
    if forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _fill(
    backend: str,
    launch: Callable[..., None],
    arguments: Sequence[Any],
    results: Sequence[Tensor],
    in_torch: Callable[..., Sequence[Tensor]],
) -> None:
    """Fill `results` by a kernel or, if that fails and nobody asked for it by name, by torch.

    Kernels are built as shapes come up, so a missing C compiler or a changed Numba can show at any call, even in a
    backward pass or a compiled graph.
    """
    failure = None
    if backend not in FAILED or os.environ.get("TRICORE_BACKEND") == backend:
        try:
            return launch(*_contiguous(arguments), *results)
        except Exception as error:
            if os.environ.get("TRICORE_BACKEND") == backend or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    for result, value in zip(results, in_torch(*arguments), strict=False):  # raises too if the arguments are at fault
        result.copy_(value)
    if failure is not None:
        FAILED.add(backend)
        logger.warning(f"TriCore falls back to its slower torch operators: the {backend} kernels failed ({failure}).")


def _define(
    backend: str,
    operator_name: str,
    kernel: Kernel,
    allocate_outputs: Callable[..., tuple[Tensor, ...]],
    inputs: str,
    flags: str,
    output_count: int,
) -> Callable[..., tuple[Tensor, ...]]:
    """Register an operator and its backward. `inputs` names the differentiable arguments, which come first."""
    name, definition = f"{backend}_{operator_name}", getattr(TORCH_OPERATORS, operator_name)
    input_count, result_count = len(inputs.split()), output_count + kernel.extra_count
    parameters = [f"Tensor {x}" for x in (*inputs.split(), "events")] + [f"bool {flag}" for flag in flags.split()]
    given_to_backward = [f"Tensor result{i}" for i in range(result_count)]
    given_to_backward += [f"Tensor grad{i}" for i in range(output_count)]

    def schema(parameters: list[str], returns: int) -> str:
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * returns)})"

    def allocate_results(*arguments: Any) -> tuple[Tensor, ...]:
        return *allocate_outputs(*arguments), *kernel.allocate_extras(*arguments)

    def allocate_grads(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_empty_like(x) for x in arguments[:input_count])

    def run_forward(*arguments: Any) -> tuple[Tensor, ...]:
        results = allocate_results(*arguments)
        _fill(backend, kernel.forward, arguments, results, definition)
        return results

    def backward_in_torch(*arguments: Any) -> tuple[Tensor, ...]:
        constants = arguments[input_count : len(parameters)]
        _, pull_back, *_ = torch.func.vjp(lambda *inputs: definition(*inputs, *constants), *arguments[:input_count])
        return pull_back(arguments[-output_count:])

    def run_backward(*arguments: Any) -> tuple[Tensor, ...]:
        grads = allocate_grads(*arguments)
        _fill(backend, kernel.backward, arguments, grads, backward_in_torch)
        return grads

    def register(
        op_name: str, run: Callable[..., Any], allocate: Callable[..., Any], schema: str
    ) -> torch.library.CustomOpDef:
        op = torch.library.custom_op(f"tricore::{op_name}", run, mutates_args=(), schema=schema)
        op.register_fake(allocate)
        return op

    forward_op = register(name, run_forward, allocate_results, schema(parameters, result_count))
    backward_schema = schema(parameters + given_to_backward, input_count)
    backward_op = register(f"{name}_backward", run_backward, allocate_grads, backward_schema)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.flags = inputs[input_count + 1 :]
        ctx.save_for_backward(*inputs[: input_count + 1], *output)
        ctx.mark_non_differentiable(*output[output_count:])
        ctx.set_materialize_grads(False)  # or autograd would fill a zero gradient for each large extra

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, results = saved[: input_count + 1], saved[input_count + 1 :]
        pairs = zip(results[:output_count], grads, strict=False)
        output_grads = [torch.zeros_like(output) if grad is None else grad for output, grad in pairs]
        # Through the op, asking for a second derivative is an error rather than a silent zero.
        run = backward_op if torch.is_grad_enabled() or any(map(_is_observed, output_grads)) else run_backward
        return *run(*tensors, *ctx.flags, *results, *output_grads), None, *(None for _ in ctx.flags)

    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = run_forward(*arguments)
        setup_context(ctx, arguments, results)
        return results

    forward_op.register_autograd(backward, setup_context=setup_context)
    overload = getattr(torch.ops.tricore, name).default
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(f"tricore::{name}", (torch.autograd.Function,), methods)  # profilers show the name

    def operator(*arguments: Any) -> tuple[Tensor, ...]:
        if _is_transformed():
            return definition(*arguments)
        if _is_observed(arguments[0]):
            return overload(*arguments)[:output_count]
        # In decoding, and in a small model's training, the dispatcher would cost as much as the kernel does.
        return (eager.apply if torch.is_grad_enabled() else run_forward)(*arguments)[:output_count]

    return operator


def define_operators(backend: str, surprise_scan: Kernel, trace_scan: Kernel, memory: Kernel) -> Operators:
    """Register torch.ops.tricore.<backend>_<operator> for the three operators."""
    memory_inputs = "write_keys values read_keys rate log_decay hops hop_weights state"
    return Operators(
        _define(backend, "surprise_scan", surprise_scan, _surprise_outputs, "inputs decay state", "gated", 3),
        _define(backend, "trace_scan", trace_scan, _trace_outputs, "addresses gate state", "", 4),
        _define(backend, "memory", memory, _memory_outputs, memory_inputs, "delta", 2),
    )
