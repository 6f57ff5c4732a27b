"""Writing the text of a Triton kernel. Operators on a `Block` add lines, as those on a CPU register do:

    total = s.variable(s.constant(0, float32, shape))
    for start in s.range(count, step):
        total.value += ...

A Python `for` over `range` runs its body once. Nothing from a model but numbers enters the text.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.backends.common.arithmetic.lanes import Lanes
from opkiln.backends.common.scheduling.buffers import Buffer, Strided
from opkiln.backends.gpu.chip import Chip
from opkiln.graph import Dim, DType, Expr, dims, dtypes
from opkiln.graph.dtypes import bool_, float16, float32, float64, int32, int64

BlockShape = tuple[int, ...]

_COMPARISONS = "<", "<=", ">", ">=", "=="
_IN_TRITON = {"fabs": "abs", "fma": "fma", "floor": "floor", "ceil": "ceil", "exp2": "exp2"}
_IN_LIBDEVICE = {"rint": "nearbyint"}
_ALIGNMENT = 16
"""Triton widens loads only where it can see that offsets are multiples of this."""


def stored_type(dtype: DType) -> DType:
    """What an element is to Triton in memory. Its own conversions of narrower floats vary with the GPU."""
    is_native = dtype.kind in "iu" or dtype in (float16, float32, float64)
    return dtype if is_native else np.dtype(f"u{dtype.itemsize}")


def _spell(dtype: DType) -> str:
    return "tl.int1" if dtype == bool_ else f"tl.{stored_type(dtype).name}"


@dataclass(frozen=True, eq=False)
class Block(Lanes):
    source: Source
    name: str
    dtype: DType
    shape: BlockShape = ()
    known: Any = None

    def __str__(self) -> str:
        return self.name

    def like(self, number: float) -> Block:
        return self.source.constant(number, self.dtype)

    def operate(self, symbol: str, other: Block | float) -> Block:
        other = self._peer(other)
        if symbol == "/" and self.dtype == float32:  # Triton's own is approximate
            return self.source.let(f"tl.div_rn({self}, {other})", float32, self, other)
        symbol = "//" if symbol == "/" and not self.is_float else symbol
        dtype = bool_ if symbol in _COMPARISONS else self.dtype
        # Triton reads a bare integer as int32, and a plain expression is easier to follow.
        right = other.known if other.known is not None and other.dtype == int32 and not other.shape else other
        expression = f"{self} {symbol} {right}"
        if symbol in _COMPARISONS and not (self.shape or other.shape):
            expression = f"tl.where({expression}, True, False)"  # else the interpreter repeats it as a number
        return self.source.let(expression, dtype, self, other)

    def select(self, if_true: Block | float, if_false: Block | float) -> Block:
        typed = if_true if isinstance(if_true, Block) else if_false
        assert isinstance(typed, Block)
        a, b = typed._peer(if_true), typed._peer(if_false)
        return self.source.let(f"tl.where({self}, {a}, {b})", typed.dtype, self, a, b)

    def bits_as(self, dtype: DType) -> Block:
        if _spell(dtype) == _spell(self.dtype):
            return replace(self, dtype=dtype, known=None)
        return self.source.let(f"{self}.to({_spell(dtype)}, bitcast=True)", dtype, self)

    def to(self, dtype: DType) -> Block:
        if dtype == self.dtype:
            return self
        return (
            ~self.equals(0) if dtype == bool_ else self.source.let(f"{self}.to({_spell(dtype)})", dtype, self)
        )

    def math(self, name: str, *others: Block | float) -> Block:
        if name == "neg":
            return self * -1  # Triton's own may be 0 - x, which loses the sign of zero
        if name == "sqrt":
            function = "tl.sqrt_rn" if self.dtype == float32 else "tl.sqrt"
        else:
            function = (
                f"tl.{_IN_TRITON[name]}"
                if name in _IN_TRITON
                else f"libdevice.{_IN_LIBDEVICE.get(name, name)}"
            )
        operands = [self, *map(self._peer, others)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return self.source.let(
            f"{function}({', '.join(x.stretched(shape).name for x in operands)})", self.dtype, shape
        )

    def stretched(self, shape: BlockShape) -> Block:
        if shape == self.shape:
            return self
        if not self.shape:
            return self.source.let(
                f"tl.broadcast_to({self}[{', '.join(['None'] * len(shape))}], {shape})", self.dtype, shape
            )
        return self.source.let(f"tl.broadcast_to({self}, {shape})", self.dtype, shape)

    def along(self, function: str, axis: int) -> Block:
        """Triton's "sum", "max" or "min", which keep the axis with length 1; or "cumsum" or "cumprod"."""
        if function.startswith("cum"):
            return self.source.let(
                f"tl.{function}({self}, {axis}).to({_spell(self.dtype)})", self.dtype, self
            )
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return self.source.let(
            f"tl.{function}({self}, {axis}, keep_dims=True).to({_spell(self.dtype)})", self.dtype, shape
        )

    def largest(self) -> Block:
        """Of all its integers."""
        return self.source.let(f"tl.max({self})", self.dtype) if self.shape else self

    def _peer(self, other: Block | float) -> Block:
        assert not isinstance(other, Block) or other.dtype == self.dtype, (self.dtype, other.dtype)
        return other if isinstance(other, Block) else self.like(other)


class Variable:
    """A block that can be assigned to in a loop. It keeps the type and shape of its first value."""

    def __init__(self, first: Block) -> None:
        self._slot = first.source.fresh(first.name, first.dtype, first.shape)

    @property
    def value(self) -> Block:
        return self._slot.source.fresh(self._slot.name, self._slot.dtype, self._slot.shape)

    @value.setter
    def value(self, new: Block) -> None:
        assert new.dtype == self._slot.dtype
        new.source.line(f"{self._slot} = {new.stretched(self._slot.shape)}")


class Source:
    def __init__(self, name: str, chip: Chip, index_type: DType) -> None:
        self.name, self.chip, self.index_type = name, chip, index_type
        self.buffers: list[Buffer] = []
        self.sizes: list[Dim] = []
        """With `buffers`, the arguments. Most dims that are numbers stand in the text."""
        self.tensors: list[Strided] = []
        """All that it loads and stores."""
        self.reaches: list[Dim] = []
        """If none of these comes near 2^31, then no index or offset does."""
        self.checks = False
        """Whether it can report a fault. Its last arguments are then where, and its first fault's number."""
        self._lines: list[str] = []
        self._known: ChainMap[str, Block] = ChainMap()
        self._numbers = itertools.count()

    def text(self) -> str:
        integers = [f"size{i}" for i in range(len(self.sizes))] + ["first_fault"] * self.checks
        pointers = [f"tensor{i}" for i in range(len(self.buffers))] + ["status"] * self.checks
        # Left to itself, Triton would compile again whenever a size became 1 or a multiple of 16.
        head = (
            f"@triton.jit(do_not_specialize={integers})",
            f"def {self.name}({', '.join(pointers + integers)}):",
        )
        return "\n".join([*head, *self._lines, ""])

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self._known.maps) + text)

    def fresh(self, expression: str, dtype: DType, shape: BlockShape = ()) -> Block:
        block = Block(self, f"v{next(self._numbers)}", dtype, shape)
        self.line(f"{block} = {expression}")
        return block

    def let(self, expression: str, dtype: DType, *shapes: Block | BlockShape) -> Block:
        """Its shape is those broadcast. An expression that is in scope already is not written again."""
        if expression not in self._known:
            shape = np.broadcast_shapes(*(x.shape if isinstance(x, Block) else x for x in shapes))
            self._known[expression] = self.fresh(expression, dtype, shape)
        return replace(self._known[expression], dtype=dtype)

    def constant(self, number: Any, dtype: DType, shape: BlockShape = ()) -> Block:
        if dtype in (float16, float32, float64):
            value = float(dtype.type(number))
            spelled: Any = value if math.isfinite(value) else f'float("{value}")'
        elif dtype.kind in "iub":
            spelled = number = int(np.array(int(number) % (1 << 64), np.uint64).astype(dtype))
        else:
            spelled = int(np.array(number, dtype).view(stored_type(dtype)))
        return replace(self.let(f"tl.full({shape}, {spelled}, {_spell(dtype)})", dtype, shape), known=number)

    def dim(self, dim: Dim) -> Block:
        self.reaches.append(dim)
        return self.argument(dim) if isinstance(dim, Expr) else self.constant(dim, self.index_type)

    def argument(self, dim: Dim) -> Block:
        factor = math.gcd(_ALIGNMENT, *dims.terms(dim).values())
        if (rest := dim // factor) not in self.sizes:
            self.sizes.append(rest)
        size = self.let(f"size{self.sizes.index(rest)}.to({_spell(self.index_type)})", self.index_type)
        return size if factor == 1 else size * factor

    def program(self, counts: Sequence[Dim]) -> list[Block]:
        """This program's place in a grid with these extents. The last changes fastest."""
        return self.unravel(
            self.let(f"tl.program_id(0).to({_spell(self.index_type)})", self.index_type), counts
        )

    def unravel(self, index: Block, extents: Sequence[Dim]) -> list[Block]:
        coordinates = []
        for extent in extents[:0:-1]:
            divisor = self.dim(extent or 1 if isinstance(extent, int) else extent)
            coordinates.append(index.like(0) if extent == 1 else index.remainder(divisor))
            index = index if extent == 1 else index / divisor
        return [index, *coordinates[::-1]] if extents else []

    def lanes(self, shape: BlockShape, axis: int) -> Block:
        """0, 1, 2 and so on along one axis of a block."""
        spread = ", ".join(":" if i == axis else "None" for i in range(len(shape)))
        own = tuple(length if i == axis else 1 for i, length in enumerate(shape))
        return self.let(f"tl.arange(0, {shape[axis]})[{spread}]", int32, own).to(self.index_type)

    def variable(self, first: Block) -> Variable:
        return Variable(first)

    def range(self, start: Block, stop: Block, step: int = 1) -> Iterator[Block]:
        counter = f"i{next(self._numbers)}"
        with self._scope(f"for {counter} in range({start}, {stop}, {step})"):
            yield self.let(f"{start.like(0)} + {counter}", self.index_type)

    @contextmanager
    def when(self, condition: Block) -> Iterator[None]:
        with self._scope(f"if {condition}"):
            yield

    @contextmanager
    def _scope(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def load(self, x: Strided, offset: Block, mask: Block | None) -> Block:
        """Where the mask is false, the bits are 0."""
        place, shape = self._access(x, offset, mask)
        stored = self.let(
            f"tl.load({place}{'' if mask is None else f', {mask.stretched(shape)}, 0'})",
            stored_type(x.dtype),
            shape,
        )
        return stored.to(bool_) if x.dtype == bool_ else stored.bits_as(x.dtype)

    def store(
        self, x: Strided, offset: Block, mask: Block | None, value: Block, atomic: str | None = None
    ) -> None:
        """`atomic` combines it with what is there: "add", "max" or "min"."""
        assert value.dtype == x.dtype
        place, shape = self._access(x, offset, mask)
        value = (value.to(dtypes.uint8) if x.dtype == bool_ else value).stretched(shape)
        operands = f"{place}, {value}, {None if mask is None else mask.stretched(shape)}"
        self.line(f'tl.atomic_{atomic}({operands}, sem="relaxed")' if atomic else f"tl.store({operands})")

    def fail_if(self, bad: Block, fault: int, value: Block) -> None:
        """Reports the launch's fault of that number and one bad lane's value, unless a fault came before."""
        self.checks = True
        with self.when(bad.to(int32).largest() > 0):
            number = self.let(f"first_fault.to(tl.int64) + {fault}", int64)
            with self.when(self.fresh(f"tl.atomic_cas(status, {number.like(0)}, {number})", int64).equals(0)):
                self.line(f"tl.store(status + 1, {bad.select(value.to(int64), -(1 << 63)).largest()})")

    def _access(self, x: Strided, offset: Block, mask: Block | None) -> tuple[str, BlockShape]:
        """Kernels are given whole buffers: a padded window starts outside its own, which Triton refuses."""
        self.tensors.append(x)
        if x.buffer not in self.buffers:
            self.buffers.append(x.buffer)
        self.reaches += [dims.product(x.buffer.type.shape), x.offset]
        offset = offset if x.offset == 0 else offset + self.argument(x.offset)
        shape = offset.shape if mask is None else np.broadcast_shapes(offset.shape, mask.shape)
        return f"tensor{self.buffers.index(x.buffer)} + {offset.stretched(shape)}", shape
