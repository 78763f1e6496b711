"""The native function that runs a program, on one thread or several. It is the same for every model.

A program is an array of int64. Each instruction holds the `FIELDS`, and then the `OPERAND_FIELDS` of its output and of
three inputs. It applies a row function at each index of three outer axes. An operand starts `offset` bytes after one of
the bases that the call supplies.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tricore_hf.kernels.numba_backend.compiler import FLUSH_DENORMALS, IS_X86, swap_float_mode
from tricore_hf.kernels.numba_backend.vectors import INT32, INT64
from tricore_hf.kernels.replay import products, rows
from tricore_hf.kernels.replay.emitting import Value, Variable, cases, loop, when

FIELDS = ("kind", "variant", "tasks", "length", "count0", "count1", "count2")
OPERAND_FIELDS = ("base", "offset", "step", "stride0", "stride1", "stride2")
INSTRUCTION_BYTES = 8 * (len(FIELDS) + 4 * len(OPERAND_FIELDS))
KINDS = ("pointwise", "reduce", "fetch", "product")
# What the threads of one call share: these, and then the bases. COUNTERS points to two zeros for each instruction.
HEADER = PROGRAM, INSTRUCTIONS, COUNTERS, ARRIVALS, SHARED = range(5)
_ENDED = -1  # in SHARED, which otherwise counts from 1 the instruction that the threads may help with


class Machine(NamedTuple):
    address: int
    ctypes: Callable[[int], None]
    lanes: int  # of a register
    engine: Any  # owns the code


def _function(module: Any, name: str, arguments: int) -> list[Value]:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64] * arguments), name)
    builder = ir.IRBuilder(function.append_basic_block())
    return [Value(builder, x) for x in function.args]


def _write_runner(module: Any, kind: str, row_function: Callable[[Value, Value, Sequence[rows.Row]], None]) -> Any:
    """A function that runs an instruction of this kind for a range of its first axis."""
    instruction, bases, start, stop = _function(module, f"replay_{kind}", 4)
    words = ((instruction + offset).load() for offset in range(0, INSTRUCTION_BYTES, 8))
    fields = {name: next(words) for name in FIELDS}
    operands = [{name: next(words) for name in OPERAND_FIELDS} for _ in range(4)]
    firsts = [(bases + x["base"] * 8).load() + x["offset"] for x in operands]
    with loop(stop, start) as i, loop(fields["count1"]) as j, loop(fields["count2"]) as k:
        shifts = [i * x["stride0"] + j * x["stride1"] + k * x["stride2"] for x in operands]
        places = [rows.Row(a + b, x["step"]) for a, b, x in zip(firsts, shifts, operands, strict=True)]
        row_function(fields["variant"], fields["length"], places)
    instruction.builder.ret_void()
    instruction.builder.function.attributes.add("noinline")
    return instruction.builder.function


def _count_up(address: Value) -> Value:
    return address.new(address.builder.atomic_rmw("add", address.pointer(INT64).raw, INT64(1), "acq_rel"))


def _watch(address: Value) -> Value:
    return address.new(address.builder.load_atomic(address.pointer(INT64).raw, "acquire", 8))


def _publish(address: Value, value: Value) -> None:
    address.builder.store_atomic(value.raw, address.pointer(INT64).raw, "release", 8)


@contextmanager
def _as_long_as(builder: Any, condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def _wait_while(builder: Any, condition: Callable[[], Value]) -> None:
    with _as_long_as(builder, condition):
        if IS_X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])


def _write_entry(module: Any, runners: Sequence[Any]) -> None:
    """The first thread to arrive leads, and waits only for tasks that others have claimed.

    So a thread that the system has put aside holds up nobody, as it would at a barrier.
    """
    (block,) = _function(module, "replay", 1)
    builder, shared, bases = block.builder, block + 8 * SHARED, block + 8 * len(HEADER)
    program, count, counters = ((block + 8 * x).load() for x in (PROGRAM, INSTRUCTIONS, COUNTERS))

    def field(index: Value, name: str) -> Value:
        return (program + index * INSTRUCTION_BYTES + 8 * FIELDS.index(name)).load()

    def run(index: Value, start: Value, stop: Value) -> None:
        for number in cases(field(index, "kind"), len(runners)):
            builder.call(runners[number], [x.raw for x in (program + index * INSTRUCTION_BYTES, bases, start, stop)])

    def take_tasks(index: Value) -> None:
        claimed, tasks, size = counters + index * 16, field(index, "tasks"), field(index, "count0")
        task = Variable(_count_up(claimed))
        with _as_long_as(builder, lambda: task.get() < tasks):
            run(index, task.get() * size / tasks, (task.get() + 1) * size / tasks)
            _count_up(claimed + 8)
            task.set(_count_up(claimed))

    mode = swap_float_mode(builder, INT32(-1), INT32(FLUSH_DENORMALS))
    with builder.if_else((_count_up(block + 8 * ARRIVALS) == 0).raw) as (leader, helper):
        with leader:
            with loop(count) as index, builder.if_else((field(index, "tasks") == 1).raw) as (alone, together):
                with alone:
                    run(index, index.like(0), field(index, "count0"))
                with together:
                    _publish(shared, index + 1)
                    take_tasks(index)
                    _wait_while(builder, lambda: _watch(counters + index * 16 + 8) < field(index, "tasks"))
            _publish(shared, block.like(_ENDED))
        with helper:
            seen = Variable(block.like(0))
            with _as_long_as(builder, lambda: seen.get() != _ENDED):
                _wait_while(builder, lambda: _watch(shared) == seen.get())
                seen.set(_watch(shared))
                with when(seen.get() != _ENDED):
                    take_tasks(seen.get() - 1)
    swap_float_mode(builder, INT32(0), mode)
    builder.ret_void()


@functools.cache
def build_machine() -> Machine:
    """Compiled in memory, for the processor that Numba compiles for."""
    with global_compiler_lock:
        triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
        lanes = 16 if "+avx512f" in features else 8
        module, product = ir.Module(), functools.partial(products.product, lanes)
        functions: list[Any] = [rows.pointwise, rows.reduce, rows.fetch, product]
        _write_entry(module, [_write_runner(module, *pair) for pair in zip(KINDS, functions, strict=True)])
        target = binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        module.triple, module.data_layout = triple, str(target.target_data)
        code = binding.parse_assembly(str(module))
        # The loops are vectorised by hand already, so higher levels would only take longer to compile.
        passes = binding.create_pass_builder(target, binding.create_pipeline_tuning_options(speed_level=1))
        passes.getModulePassManager().run(code, passes)
        engine = binding.create_mcjit_compiler(code, target)
        engine.finalize_object()
        address = engine.get_function_address("replay")
    return Machine(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), lanes, engine)
