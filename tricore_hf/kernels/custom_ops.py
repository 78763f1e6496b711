"""Turns a backend's kernels into torch custom ops, so that autograd and torch.compile can use them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tricore_hf.ops_tricore import Operators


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
    """Whether autograd, a compiler, a tracer or a tensor subclass needs to see the call."""
    return (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _define(
    name: str,
    kernel: Kernel,
    allocate_outputs: Callable[..., tuple[Tensor, ...]],
    inputs: str,
    flags: str,
    output_count: int,
) -> Callable[..., tuple[Tensor, ...]]:
    """Register tricore::<name> and its backward. `inputs` names the differentiable arguments, which come first."""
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
        kernel.forward(*_contiguous(arguments), *results)
        return results

    def run_backward(*arguments: Any) -> tuple[Tensor, ...]:
        grads = allocate_grads(*arguments)
        kernel.backward(*_contiguous(arguments), *grads)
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
        return *backward_op(*tensors, *ctx.flags, *results, *output_grads), None, *(None for _ in ctx.flags)

    forward_op.register_autograd(backward, setup_context=setup_context)
    overload = getattr(torch.ops.tricore, name).default

    def operator(*arguments: Any) -> tuple[Tensor, ...]:
        # In decoding, the dispatcher would cost more than the kernel does.
        return (overload if _is_observed(arguments[0]) else run_forward)(*arguments)[:output_count]

    return operator


def define_operators(backend: str, surprise_scan: Kernel, trace_scan: Kernel, memory: Kernel) -> Operators:
    """Register torch.ops.tricore.<backend>_<operator> for the three operators."""
    memory_inputs = "write_keys values read_keys rate log_decay hops hop_weights state"
    return Operators(
        _define(f"{backend}_surprise_scan", surprise_scan, _surprise_outputs, "inputs decay state", "gated", 3),
        _define(f"{backend}_trace_scan", trace_scan, _trace_outputs, "addresses gate state", "", 4),
        _define(f"{backend}_memory", memory, _memory_outputs, memory_inputs, "delta", 2),
    )
