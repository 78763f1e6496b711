"""Compiles a kernel into a C function that any number of threads can enter, and caches it on disk."""

import functools
import hashlib
import itertools
import platform
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from tricore_hf import ops_tricore
from tricore_hf.kernels.numba_backend.arrays import ArrayType, make_array
from tricore_hf.kernels.numba_backend.vectors import INT32, INT64, intrinsic

Parameters = tuple[tuple[str, Any], ...]  # names and Numba types

# The threads of one launch share a block of int64: these four, then each argument. An array is its address and fields.
HEADER = TASK_COUNT, NEXT_TASK, FINISHED_TASKS, NEXT_WORKER = range(4)
FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of MXCSR
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# Numba watches only the file of the function that it caches, but kernels inline code and constants from all of these.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(ops_tricore.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


@intrinsic
def _as_block(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], INT64.as_pointer())

    return types.CPointer(types.int64)(address), emit


@intrinsic
def _count_up(_: Any, block: Any, field: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), INT64(1), "acq_rel")

    return types.int64(block, types.int64), emit


def swap_float_mode(builder: Any, keep: Any, add: Any) -> Any:
    """Set this thread's MXCSR to `old & keep | add`, and return the old one. Only x86 is slow on denormals."""
    slot = cgutils.alloca_once_value(builder, INT32(0))

    def transfer(instruction: str) -> None:
        if IS_X86:
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}")
            builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])

    transfer("stmxcsr")
    old = builder.load(slot)
    builder.store(builder.or_(builder.and_(old, keep), add), slot)
    transfer("ldmxcsr")
    return old


@intrinsic
def _swap_float_mode(_: Any, keep: Any, add: Any) -> Any:
    return types.int32(types.int32, types.int32), lambda _, builder, __, values: swap_float_mode(builder, *values)


def _unpacker(parameters: Parameters, function: Callable[..., None]) -> Any:
    """An intrinsic that reads from the block those of the parameters that `function` names."""
    wanted = [name for name in function.__annotations__ if name in dict(parameters)]
    result = types.Tuple([dict(parameters)[name] for name in wanted])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = (builder.load(builder.gep(values[0], [INT64(i)])) for i in itertools.count(len(HEADER)))
        arguments = {}
        for name, kind in parameters:
            arguments[name] = next(fields)
            if isinstance(kind, ArrayType):
                pointer = builder.inttoptr(arguments[name], context.get_value_type(kind.dtype).as_pointer())
                arguments[name] = make_array(builder, pointer, [next(fields) for _ in range(kind.field_count)])
        return context.make_tuple(builder, result, [arguments[name] for name in wanted])

    def unpack(_: Any, block: Any) -> Any:
        return result(block), emit

    return intrinsic(unpack)


# Each copy of `_work` gets its own values for these. A closure would put their unstable pickles in Numba's cache key.
_run: Any = None
_finish: Any = None
_run_arguments: Any = None
_finish_arguments: Any = None


def _work(address: Any) -> None:
    """Claim tasks until none is left. The thread that completes the last one also finishes the launch."""
    block = _as_block(address)
    mode = _swap_float_mode(-1, FLUSH_DENORMALS)
    worker = -1
    while True:
        task = _count_up(block, NEXT_TASK)
        if task >= block[TASK_COUNT]:
            break
        if worker < 0:
            worker = _count_up(block, NEXT_WORKER)
        _run(task, worker, *_run_arguments(block))
        if _count_up(block, FINISHED_TASKS) == block[TASK_COUNT] - 1:
            _finish(*_finish_arguments(block))
    _swap_float_mode(0, mode)


@functools.cache
def compile_kernel(run: Callable[..., None], finish: Callable[..., None], parameters: Parameters) -> Any:
    """A `numba.cfunc` that takes the address of a block."""
    own_globals = {
        "_run": run,
        "_finish": finish,
        "_run_arguments": _unpacker(parameters, run),
        "_finish_arguments": _unpacker(parameters, finish),
    }
    work = FunctionType(_work.__code__, globals() | own_globals)
    # The name picks the cache files. Variants must not share them: processes that compile at the same time would give
    # two variants the same number in Numba's index, and later load the wrong machine code.
    identity = repr((_SOURCE_DIGEST, parameters, numba.__version__, cpu_target.target_context.codegen().magic_tuple()))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
    work.__qualname__ = f"{run.__module__.rpartition('.')[2]}_{run.__name__.strip('_')}_{digest}"
    signature = types.void(types.voidptr)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(work)
    except (RuntimeError, OSError):  # there is no folder that the cache can be written to
        return numba.cfunc(signature, error_model="numpy")(work)
