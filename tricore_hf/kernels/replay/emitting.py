"""Writes LLVM's instructions as Python expressions and `with` blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tricore_hf.kernels.numba_backend.vectors import CONTRACT, INT32, INT64, shuffle

LANES = 16  # LLVM splits a vector over whatever registers the CPU has
FLOAT = ir.FloatType()


def vector_of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


VECTOR = vector_of(FLOAT)


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(left: "Value", right: Any) -> "Value":
        operands = left.raw, left.like(right).raw
        if left.is_float:
            return left.new(getattr(left.builder, on_floats)(*operands, flags=CONTRACT))
        return left.new(getattr(left.builder, on_integers)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], Any]:
    def apply(left: "Value", right: Any) -> "Value":
        on_floats = left.builder.fcmp_unordered if symbol == "!=" else left.builder.fcmp_ordered
        return left.new(
            (on_floats if left.is_float else left.builder.icmp_signed)(symbol, left.raw, left.like(right).raw)
        )

    return apply


class Value:
    """A number or a vector in the function that is being written. An address is an int64."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.is_float = getattr(raw.type, "element", raw.type) == FLOAT

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def like(self, x: Any) -> "Value":
        """A Python number becomes a constant of this value's type."""
        kind = self.raw.type
        return x if isinstance(x, Value) else self.new(kind([x] * kind.count if hasattr(kind, "count") else x))

    __add__, __sub__, __mul__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub"), _arithmetic("mul", "fmul")
    __truediv__, __and__, __or__ = _arithmetic("sdiv", "fdiv"), _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __eq__, __ne__, __gt__, __ge__ = map(_comparison, ("<", "<=", "==", "!=", ">", ">="))

    def where(self, chosen: "Value", otherwise: Any) -> "Value":
        return self.new(self.builder.select(self.raw, chosen.raw, chosen.like(otherwise).raw))

    def cast(self, instruction: str, element: Any) -> "Value":
        lanes = getattr(self.raw.type, "count", None)
        return self.new(getattr(self.builder, instruction)(self.raw, vector_of(element, lanes) if lanes else element))

    def call(self, name: str, result: Any, *arguments: Any) -> "Value":
        raws = [x.raw if isinstance(x, Value) else x for x in (self, *arguments)]
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(result, [x.type for x in raws]), name
        )
        return self.new(self.builder.call(function, raws))

    def math(self, name: str) -> "Value":
        return self.call(f"llvm.{name}.v{LANES}f32", VECTOR)

    def lanes(self, picks: Sequence[int], more: "Value | None" = None) -> "Value":
        return self.new(shuffle(self.builder, self.raw, (self if more is None else more).raw, picks))

    def spread(self) -> "Value":
        single = self.builder.insert_element(vector_of(self.raw.type, 1)(None), self.raw, INT32(0))
        return self.new(single).lanes([0] * LANES)

    def pointer(self, kind: Any) -> "Value":
        return self.new(self.builder.inttoptr(self.raw, kind.as_pointer()))

    def load(self, kind: Any = INT64) -> "Value":
        return self.new(self.builder.load(self.pointer(kind).raw, align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type).raw, align=1)

    def load_lanes(self, mask: "Value | None", filler: float = 0.0) -> "Value":
        if mask is None:
            return self.load(VECTOR)
        return self.pointer(VECTOR).call(
            f"llvm.masked.load.v{LANES}f32.p0", VECTOR, INT32(4), mask, VECTOR([filler] * LANES)
        )

    def store_lanes(self, mask: "Value | None", vector: "Value") -> None:
        if mask is None:
            return self.store(vector)
        vector.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), self.pointer(VECTOR), INT32(4), mask)

    def prefetch(self) -> None:
        self.pointer(ir.IntType(8)).call("llvm.prefetch.p0", ir.VoidType(), INT32(0), INT32(3), INT32(1))


class Variable:
    def __init__(self, first: Value) -> None:
        self._builder, self._slot = first.builder, cgutils.alloca_once(first.builder, first.raw.type)
        self.set(first)

    @property
    def address(self) -> Value:
        return Value(self._builder, self._builder.ptrtoint(self._slot, INT64))

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


@contextmanager
def loop(stop: Value, start: Any = 0, step: int = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(stop.builder, stop.like(start).raw, stop.raw, INT64(step)) as (index, _):
        yield stop.new(index)


def when(condition: Value) -> Any:
    return condition.builder.if_then(condition.raw)


def cases(choice: Value, count: int) -> Iterator[int]:
    """Yields each number below `count`, while the code that runs for it is written."""
    builder = choice.builder
    end = builder.append_basic_block()
    switch = builder.switch(choice.raw, end)
    for number in range(count):
        switch.add_case(INT64(number), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield number
        builder.branch(end)
    builder.position_at_end(end)


def vectors_of_row(length: Value) -> Iterator[tuple[Value, Value | None]]:
    """Yields a vector's first index twice: inside a loop over the whole vectors, and with a mask for what is left."""
    whole = length & -LANES
    with loop(whole, step=LANES) as start:
        yield start, None
    with when(whole < length):
        yield whole, (length - whole).cast("trunc", INT32).spread() > length.new(vector_of(INT32)(list(range(LANES))))
