"""A decoding step on a GPU: plain calls at first, and then a CUDA graph, which may be of compiled kernels."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tricore_hf.backends_tricore import logger
from tricore_hf.cuda_graph import CudaGraphed

GRAPH_AFTER_TOKENS = 16
Step = Callable[..., Sequence[Tensor]]
_TURN = threading.RLock()  # one for all steps, because two captures must not overlap


def _matmul_as_sum(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _linear_as_sum(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.unsqueeze(-2) * weight).sum(-1)
    return product if bias is None else product + bias


def compile_step(step: nn.Module, ids: Tensor, state: Sequence[Tensor]) -> Step:
    """The step as GPU kernels for inputs like these. It shares the weights.

    The step is exported and handed to Inductor, because torch.compile's checks on each call would cost as much as a
    small model's arithmetic.
    """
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


class GpuStep:
    """A step for one batch size. It is given as a function that makes it, so that this keeps no model alive."""

    def __init__(self, make_step: Callable[[], nn.Module], compile: bool) -> None:
        self._make_step, self._compile = make_step, compile
        self._step: Step = lambda *inputs: make_step()(*inputs)
        self._tokens = 0
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        # A graph has one set of buffers, so threads and CUDA streams take turns. Buffers made in inference mode could
        # not be written outside it.
        with _TURN, torch.inference_mode(False), torch.no_grad():
            stream = torch.cuda.current_stream(inputs[0].device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            if self._tokens == (1 if self._compile else GRAPH_AFTER_TOKENS):
                self._speed_up(*inputs)
            self._tokens += 1
            return self._step(*inputs)

    def _speed_up(self, ids: Tensor, *state: Tensor) -> None:
        try:
            graphed = CudaGraphed(compile_step(self._make_step(), ids, state) if self._compile else self._step)
            for _ in range(CudaGraphed.WARM_UP_CALLS + 1):
                graphed(ids, *state)
            self._step = graphed
        except Exception as error:  # such as no compiler or no memory; whatever it is, decoding can go on
            logger.warning(f"TriCore decodes without its fast step: {error}")
