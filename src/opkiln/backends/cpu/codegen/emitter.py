"""Control flow for emitted code, so that a kernel reads as the loop nest that it becomes:

    for row in k.range(rows):
        total = k.variable(k.constant(0, float32, lanes))
        for span in k.spans(0, columns, lanes):
            total.value += (x + row * columns)[span]
        sums[row] = total.value.fold(operator.add)

A Python `for` over one of these runs its body once (`spans`: once more, for the tail) to emit the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span, call, literal, llvm_type
from opkiln.backends.cpu.runtime.linker import callee_symbol
from opkiln.backends.cpu.target import Target
from opkiln.graph import DType, dtypes
from opkiln.system.memory import CACHE_LINE

WORD = ir.IntType(64)
Index = Reg | int


@dataclass(frozen=True)
class Routine:
    """The description of a native function from 64-bit words to one such word.

    The description alone determines the code, so its `repr` is the key in the kernel cache.
    """

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def parameter_count(self) -> int:
        raise NotImplementedError

    def callees(self) -> tuple[Routine, ...]:
        """The routines that this one calls. They are compiled once, for all of their callers."""
        return ()

    def define(self, k: Emitter) -> None:
        raise NotImplementedError


class Variable:
    """A register that can be assigned to. It has the type of its first value."""

    def __init__(self, slot: ir.Value, first: Reg) -> None:
        self._slot, self._first = slot, first
        self.value = first

    @property
    def value(self) -> Reg:
        return self._first.like(self._first.builder.load(self._slot, typ=self._first.ir.type))

    @value.setter
    def value(self, new: Reg | int) -> None:
        self._first.builder.store(self._first.unify(new)[1].ir, self._slot)


class Emitter:
    def __init__(self, module: ir.Module, name: str, routine: Routine, target: Target) -> None:
        self.target = target
        self.result: Index = 0
        """What the routine returns if it reaches its end."""
        self.on_return: list[Callable[[], None]] = []
        """Each emits code that is to run before the routine returns, wherever it does."""
        self._callees = routine.callees()
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * routine.parameter_count()), name)
        function.attributes.add("nounwind")
        self._stack = ir.IRBuilder(function.append_basic_block())
        self._first_block = function.append_basic_block()
        self.builder = ir.IRBuilder(self._first_block)
        self.parameters = [Reg(self.builder, argument, dtypes.int64) for argument in function.args]

    def finish(self) -> None:
        self.return_(self.result)
        self._stack.branch(self._first_block)

    def constant(self, number: Any, dtype: DType = dtypes.int64, lanes: int = 1) -> Reg:
        return literal(self.builder, number, dtype, lanes)

    def index(self, index: Index) -> Reg:
        return index if isinstance(index, Reg) else self.constant(index)

    def lane_numbers(self, lanes: int, dtype: DType = dtypes.int64) -> Reg:
        if lanes == 1:
            return self.constant(0, dtype)
        return Reg(self.builder, ir.Constant(llvm_type(dtype, lanes), list(range(lanes))), dtype, lanes)

    def variable(self, first: Index) -> Variable:
        first = self.index(first)
        return Variable(self._stack.alloca(first.ir.type), first)

    def local(self, dtype: DType, count: int) -> Pointer:
        """An array on the stack."""
        slot = self._stack.alloca(ir.IntType(8), count * dtype.itemsize)
        slot.align = CACHE_LINE
        return Pointer(Reg(self.builder, self.builder.ptrtoint(slot, WORD), dtypes.int64), dtype)

    @contextmanager
    def when(self, condition: Reg, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ir, likely):
            yield

    def either(self, condition: Reg) -> Iterator[bool]:
        """Yields True to emit the code for a true condition, then False for the other side."""
        with self.builder.if_else(condition.ir) as sides:
            for side, outcome in zip(sides, (True, False), strict=True):
                with side:
                    yield outcome

    def return_(self, result: Index = 0) -> None:
        for emit in self.on_return:
            emit()
        self.builder.ret(self.index(result).ir)

    @contextmanager
    def loop(self) -> Iterator[LoopExit]:
        """Repeats the block until `until(condition)`, which it yields, is called with a true one."""
        start, end = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(start)
        self.builder.position_at_end(start)
        yield LoopExit(self.builder, end)
        self.builder.branch(start)
        self.builder.position_at_end(end)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Reg]:
        if stop is None:
            start, stop = 0, start
        counter = self.variable(start)
        with self.when(counter.value < stop), self.loop() as until:
            index = counter.value
            yield index
            counter.value = index + step
            until(counter.value >= stop)

    def mask(self, count: Reg, lanes: int) -> Reg:
        """True in the first `count` lanes."""
        return self.lane_numbers(lanes, dtypes.int32) < count.min(lanes).to(dtypes.int32)

    def spans(self, start: Index, stop: Index, lanes: int, has_no_tail: bool = False) -> Iterator[Span]:
        """Vector steps over a range. `has_no_tail` promises that `lanes` divides its length."""
        start, stop = self.index(start), self.index(stop)
        tail = stop if has_no_tail or lanes == 1 else start + round_down(stop - start, lanes)
        for index in self.range(start, tail, lanes):
            yield Span(index, lanes)
        if tail is not stop:
            with self.when(tail < stop):
                yield Span(tail, lanes, self.mask(stop - tail, lanes))

    def call(self, callee: Routine | str, *arguments: Index | Pointer) -> Reg:
        """Call one of this routine's callees, or a function of the C library."""
        name = callee if isinstance(callee, str) else callee_symbol(self._callees.index(callee))
        return Reg(self.builder, call(self.builder, name, WORD, *self._words(arguments)), dtypes.int64)

    def call_address(self, address: Reg, *arguments: Index | Pointer) -> Reg:
        function = self.builder.inttoptr(
            address.ir, ir.FunctionType(WORD, [WORD] * len(arguments)).as_pointer()
        )
        return Reg(self.builder, self.builder.call(function, self._words(arguments)), dtypes.int64)

    def _words(self, arguments: tuple[Index | Pointer, ...]) -> list[ir.Value]:
        return [(x.address if isinstance(x, Pointer) else self.index(x)).ir for x in arguments]


@dataclass
class LoopExit:
    builder: ir.IRBuilder
    end: ir.Block

    def __call__(self, condition: Reg) -> None:
        rest = self.builder.append_basic_block()
        self.builder.cbranch(condition.ir, self.end, rest)
        self.builder.position_at_end(rest)


def ceildiv(a: Reg, b: Index) -> Reg:
    return (a + (b - 1)) // b


def round_down(x: Reg, power_of_two: int) -> Reg:
    return x & -power_of_two


def unravel(index: Reg, extents: Sequence[Reg]) -> list[Reg]:
    """The coordinates of a flat index. The first extent is not needed, and so not read."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(index % extent)
        index = index // extent
    return [index, *coordinates[::-1]] if extents else []
