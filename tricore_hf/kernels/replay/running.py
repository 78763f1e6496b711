"""Places a recorded program's buffers in memory, and runs it."""

import array
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tricore_hf.kernels.numba_backend.threads import run_on_threads
from tricore_hf.kernels.replay.emitting import LANES
from tricore_hf.kernels.replay.machine import COUNTERS, HEADER, INSTRUCTIONS, KINDS, PROGRAM, build_machine
from tricore_hf.kernels.replay.program import Buffer, Instruction, Program, UnsupportedError, View, dense
from tricore_hf.kernels.replay.recording import Recorder, Tracing

# In numbers read. Below these, other threads cost more than they save: in a whole program, and in one instruction.
_SMALLEST_SHARED_PROGRAM, _SMALLEST_SHARED_WORK = 2**21, 2**15
_TASKS_PER_THREAD = 2
_ANYWHERE, _SCRATCH, _FIRST_TENSOR = range(3)  # the bases: 0 for weights, then the scratch, the inputs and the outputs
_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.3}  # far above rounding, which torch does after every operation
_of_this_thread = threading.local()
Places = dict[Buffer, tuple[int, int]]  # the base, and the offset in bytes


def _needed(instructions: Sequence[Instruction], outputs: Sequence[Buffer]) -> list[Instruction]:
    live, kept = set(outputs), []
    for instruction in reversed(instructions):
        if instruction.operands[0].view.buffer in live:
            live.update(x.view.buffer for x in instruction.operands)
            kept.append(instruction)
    return kept[::-1]


def _place_the_rest(instructions: Sequence[Instruction], places: Places) -> int:
    """Returns the scratch's size in bytes. A buffer takes over from one that is done, so the scratch stays in cache."""
    last_use = {x.view.buffer: index for index, instruction in enumerate(instructions) for x in instruction.operands}
    free: dict[int, list[tuple[int, int]]] = defaultdict(list)
    end = 0
    for index, instruction in enumerate(instructions):
        buffers = dict.fromkeys(x.view.buffer for x in instruction.operands)
        for buffer in buffers:
            if buffer.address is not None:
                places[buffer] = _ANYWHERE, buffer.address
            elif buffer not in places and free[buffer.size]:
                places[buffer] = free[buffer.size].pop()
            elif buffer not in places:
                places[buffer], end = (_SCRATCH, end), end + 4 * (buffer.size + -buffer.size % LANES)
        for buffer in buffers:
            if last_use[buffer] == index and places[buffer][0] == _SCRATCH:
                free[buffer.size].append(places[buffer])
    return end


def _encoded(instruction: Instruction, places: Places, threads: int) -> list[int]:
    spare = 3 - len(instruction.counts)
    counts = [*instruction.counts] + [1] * spare
    is_shared = threads > 1 and instruction.work >= _SMALLEST_SHARED_WORK
    tasks = min(counts[0], _TASKS_PER_THREAD * threads) if is_shared else 1
    words = [KINDS.index(instruction.kind), instruction.variant, tasks, instruction.length, *counts]
    for view, step, strides in instruction.operands:
        (base, offset), size = places[view.buffer], view.buffer.dtype.itemsize
        words += [base, offset + size * view.offset, int(size * step), *[size * x for x in strides]] + [0] * spare
    return words + words[-6:] * (4 - len(instruction.operands))  # an unused input is read too, so it repeats the last


class Replay:
    """`function` for contiguous CPU tensors with the shapes and dtypes of `inputs`. Nothing checks those later.

    The weights are read at each call, and must stay where they lie. All else is in fp32, the outputs too.
    Several threads may call it at once.

    Raises:
        UnsupportedError: If the function does anything that a replay would not repeat.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> None:
        self._machine = build_machine()
        program = Program(self._machine.lanes)
        with torch.inference_mode(False), torch.no_grad():  # in inference mode, composite operators would arrive whole
            blanks = [torch.zeros(x.shape, dtype=x.dtype, device="cpu") for x in inputs]
            with Recorder(program, blanks, weights) as recorder:
                results = function(*blanks)
        places = {x: (_FIRST_TENSOR + i, 0) for i, x in enumerate(recorder.inputs)}
        outputs: list[Buffer] = []
        for view in map(recorder.view, results):
            outputs.append(self._output_buffer(program, view, places))
            places[outputs[-1]] = _FIRST_TENSOR + len(places), 0
        instructions = _needed(program.instructions, outputs)
        self._scratch_bytes = _place_the_rest(instructions, places)
        self._is_shared = sum(x.work for x in instructions) >= _SMALLEST_SHARED_PROGRAM
        threads = torch.get_num_threads() if self._is_shared else 1
        self._words = array.array("q", [word for x in instructions for word in _encoded(x, places, threads)])
        self._header = [0] * (len(HEADER) + _FIRST_TENSOR)
        self._header[PROGRAM], self._header[INSTRUCTIONS] = self._words.buffer_info()[0], len(instructions)
        self._owners = [x.owner for x in places]
        self._results = [torch.empty(x.shape, dtype=torch.float32, device="cpu") for x in results]
        self._check(function, inputs, _TOLERANCE[results[0].dtype])

    def _check(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], tolerance: float) -> None:
        """The recording was made on zeros, so other inputs find any value that reached it past the dispatcher."""
        seeded = torch.Generator().manual_seed(0)
        inputs = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in inputs]
        inputs = [x.normal_(std=0.1, generator=seeded) if x.is_floating_point() else x.fill_(1) for x in inputs]
        with torch.no_grad(), Tracing():
            results = function(*inputs)
        errors = [(x - y).norm() / y.norm() for x, y in zip(self(*inputs), results, strict=True)]
        if any(x > tolerance for x in errors):
            raise UnsupportedError("its replay gives other results")

    @staticmethod
    def _output_buffer(program: Program, view: View, places: Places) -> Buffer:
        """The view's own, if the output can be made in place."""
        out = dense(view.shape)
        is_whole = view.buffer.size == out.buffer.size and view.has_strides(out.strides)
        if is_whole and view.buffer.address is None and view.buffer not in places:
            return view.buffer
        return program.map("copy", view, out=out).buffer

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = list(map(torch.empty_like, self._results))
        if (scratch := getattr(_of_this_thread, "scratch", None)) is None or scratch.nbytes < self._scratch_bytes:
            scratch = _of_this_thread.scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device="cpu")
        block = array.array("q", [*self._header, *map(Tensor.data_ptr, inputs), *map(Tensor.data_ptr, outputs)])
        block[len(HEADER) + _SCRATCH] = scratch.data_ptr()
        if self._is_shared:
            counters = array.array("q", bytes(16 * block[INSTRUCTIONS]))
            block[COUNTERS] = counters.buffer_info()[0]
        run_on_threads(self._machine, block.buffer_info()[0], torch.get_num_threads() if self._is_shared else 1)
        return outputs
