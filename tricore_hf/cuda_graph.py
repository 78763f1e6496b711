"""Replays a function as one CUDA graph: small models on a GPU are bound by kernel launches."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """With one launch for each dtype."""
    groups = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
    for source, target in zip(sources, targets, strict=True):
        groups[target.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([x for x, _ in pairs], [x for _, x in pairs])


class CudaGraphed:
    """Calls a function of same-shaped tensors normally a few times, then captures it, and from then on replays it.

    Each call runs the function exactly once, so it may have effects on tensors, as an optimizer step does. It runs on
    the device of its first input, whichever device is current.
    """

    WARM_UP_CALLS = 3  # kernels compile, and the optimizer allocates its state

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._calls = 0
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        # A capture records only the current device's work, and its replays would leave another's outputs frozen.
        with torch.cuda.device(inputs[0].device):
            return self._call(inputs)

    def _call(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._calls:
            self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._calls += 1
        if self._calls <= self.WARM_UP_CALLS:
            # On the stream that will capture: autograd and cuBLAS tie what they set up to a stream.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                outputs = self._function(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return outputs
        if not self._inputs:
            self._inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        _copy(inputs, self._inputs)
        self._graph.replay()
        _copy(self._outputs, outputs := tuple(map(torch.empty_like, self._outputs)))  # the next replay overwrites them
        return outputs
