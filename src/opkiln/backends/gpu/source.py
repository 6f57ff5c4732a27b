"""Writes the text of a Triton kernel.

A *program* is one instance of a kernel, as a CUDA thread block is. A *block* is a tensor that a program
holds in registers, and a *lane* is one element of it. Each operator on a `Block` appends a line to the text:

    total = writer.variable(writer.constant(0, float32, (128,)))
    for start in writer.range(writer.dim(0), writer.dim(length), 128):
        total.value += writer.load(x, start + writer.lanes((128,), 0), mask=None)

That Python loop runs its body once, to write the body of a Triton loop. No name or string from a model ever
enters the text, only numbers.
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
    """The type in which Triton loads and stores an element.

    bfloat16 and float8 are loaded as unsigned integers and converted by our own bit operations, since
    Triton's conversions of them differ from GPU to GPU.
    """
    is_native = dtype.kind in "iu" or dtype in (float16, float32, float64)
    return dtype if is_native else np.dtype(f"u{dtype.itemsize}")


def _triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype == bool_ else f"tl.{stored_type(dtype).name}"


@dataclass(frozen=True, eq=False)
class Block(Lanes):
    """A value in the kernel. `name` is the Triton variable that holds it."""

    writer: KernelWriter
    name: str
    dtype: DType
    shape: BlockShape = ()
    known: Any = None

    def __str__(self) -> str:
        return self.name

    def like(self, number: float) -> Block:
        return self.writer.constant(number, self.dtype)

    def operate(self, symbol: str, other: Block | float) -> Block:
        other = self._as_block(other)
        if symbol == "/" and self.dtype == float32:  # Triton's own is approximate
            return self.writer.let(f"tl.div_rn({self}, {other})", float32, self, other)
        if symbol == "/" and not self.is_float:
            symbol = "//"
        dtype = bool_ if symbol in _COMPARISONS else self.dtype
        # An int32 literal can stand in the expression itself, since Triton reads a bare integer as int32.
        is_int32_literal = other.known is not None and other.dtype == int32 and not other.shape
        right = other.known if is_int32_literal else other
        expression = f"{self} {symbol} {right}"
        if symbol in _COMPARISONS and not (self.shape or other.shape):
            # Without this, Triton's interpreter broadcasts a scalar comparison as a number, not a boolean.
            expression = f"tl.where({expression}, True, False)"
        return self.writer.let(expression, dtype, self, other)

    def select(self, if_true: Block | float, if_false: Block | float) -> Block:
        typed = if_true if isinstance(if_true, Block) else if_false
        assert isinstance(typed, Block)
        a, b = typed._as_block(if_true), typed._as_block(if_false)
        return self.writer.let(f"tl.where({self}, {a}, {b})", typed.dtype, self, a, b)

    def bits_as(self, dtype: DType) -> Block:
        if _triton_type(dtype) == _triton_type(self.dtype):
            return replace(self, dtype=dtype, known=None)
        return self.writer.let(f"{self}.to({_triton_type(dtype)}, bitcast=True)", dtype, self)

    def to(self, dtype: DType) -> Block:
        if dtype == self.dtype:
            return self
        if dtype == bool_:
            return ~self.equals(0)
        return self.writer.let(f"{self}.to({_triton_type(dtype)})", dtype, self)

    def math(self, name: str, *others: Block | float) -> Block:
        if name == "neg":
            return self * -1  # Triton's own may be 0 - x, which loses the sign of zero
        if name == "sqrt":
            function = "tl.sqrt_rn" if self.dtype == float32 else "tl.sqrt"
        elif name in _IN_TRITON:
            function = f"tl.{_IN_TRITON[name]}"
        else:
            function = f"libdevice.{_IN_LIBDEVICE.get(name, name)}"
        operands = [self, *map(self._as_block, others)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        arguments = ", ".join(x.broadcast_to(shape).name for x in operands)
        return self.writer.let(f"{function}({arguments})", self.dtype, shape)

    def broadcast_to(self, shape: BlockShape) -> Block:
        if shape == self.shape:
            return self
        operand = self.name
        if not self.shape:  # a scalar needs its axes first
            new_axes = ", ".join("None" for _ in shape)
            operand = f"{self}[{new_axes}]"
        return self.writer.let(f"tl.broadcast_to({operand}, {shape})", self.dtype, shape)

    def reduce(self, function: str, axis: int) -> Block:
        """Triton's "sum", "max" or "min". The axis stays, with length 1."""
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        expression = f"tl.{function}({self}, {axis}, keep_dims=True).to({_triton_type(self.dtype)})"
        return self.writer.let(expression, self.dtype, shape)

    def scan(self, function: str, axis: int) -> Block:
        """Triton's "cumsum" or "cumprod"."""
        expression = f"tl.{function}({self}, {axis}).to({_triton_type(self.dtype)})"
        return self.writer.let(expression, self.dtype, self)

    def max_of_all(self) -> Block:
        """The largest lane of a block of integers, as a scalar."""
        return self.writer.let(f"tl.max({self})", self.dtype) if self.shape else self

    def _as_block(self, other: Block | float) -> Block:
        assert not isinstance(other, Block) or other.dtype == self.dtype, (self.dtype, other.dtype)
        return other if isinstance(other, Block) else self.like(other)


class LoopVariable:
    """A block that can be assigned to in a loop. It keeps the type and shape of its first value."""

    def __init__(self, first: Block) -> None:
        self._slot = first.writer.assign(first.name, first.dtype, first.shape)

    @property
    def value(self) -> Block:
        return self._slot.writer.assign(self._slot.name, self._slot.dtype, self._slot.shape)

    @value.setter
    def value(self, new: Block) -> None:
        assert new.dtype == self._slot.dtype
        new.writer.line(f"{self._slot} = {new.broadcast_to(self._slot.shape)}")


class KernelWriter:
    """Collects a kernel's lines, and the arguments that they turn out to need."""

    def __init__(self, name: str, chip: Chip, index_type: DType) -> None:
        self.name, self.chip, self.index_type = name, chip, index_type
        self.buffers: list[Buffer] = []
        """The pointer arguments."""
        self.sizes: list[Dim] = []
        """The integer arguments: offsets and dynamic dims. Fixed dims are literals in the text."""
        self.tensors: list[Strided] = []
        """Every view of a buffer that the kernel loads or stores."""
        self.index_bounds: list[Dim] = []
        """If all of these are well below 2^31, then 32 bits hold every index and offset."""
        self.can_fault = False
        """Whether it can report bad data. It then takes two more arguments: `status` and `first_fault`."""
        self._lines: list[str] = []
        self._in_scope: ChainMap[str, Block] = ChainMap()
        self._numbers = itertools.count()

    def text(self) -> str:
        integers = [f"size{i}" for i in range(len(self.sizes))]
        pointers = [f"tensor{i}" for i in range(len(self.buffers))]
        if self.can_fault:
            integers.append("first_fault")
            pointers.append("status")
        # Left to itself, Triton would compile again whenever a size became 1 or a multiple of 16.
        head = (
            f"@triton.jit(do_not_specialize={integers})",
            f"def {self.name}({', '.join(pointers + integers)}):",
        )
        return "\n".join([*head, *self._lines, ""])

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self._in_scope.maps) + text)

    def assign(self, expression: str, dtype: DType, shape: BlockShape = ()) -> Block:
        block = Block(self, f"v{next(self._numbers)}", dtype, shape)
        self.line(f"{block} = {expression}")
        return block

    def let(self, expression: str, dtype: DType, *shapes: Block | BlockShape) -> Block:
        """Names an expression, or reuses its name in this scope. `shapes` broadcast to its shape."""
        if expression not in self._in_scope:
            shape = np.broadcast_shapes(*(x.shape if isinstance(x, Block) else x for x in shapes))
            self._in_scope[expression] = self.assign(expression, dtype, shape)
        return replace(self._in_scope[expression], dtype=dtype)

    def constant(self, number: Any, dtype: DType, shape: BlockShape = ()) -> Block:
        if dtype in (float16, float32, float64):
            value = float(dtype.type(number))
            spelled: Any = value if math.isfinite(value) else f'float("{value}")'
        elif dtype.kind in "iub":
            spelled = number = int(np.array(int(number) % (1 << 64), np.uint64).astype(dtype))
        else:
            spelled = int(np.array(number, dtype).view(stored_type(dtype)))
        return replace(
            self.let(f"tl.full({shape}, {spelled}, {_triton_type(dtype)})", dtype, shape), known=number
        )

    def dim(self, dim: Dim) -> Block:
        self.index_bounds.append(dim)
        return self.argument(dim) if isinstance(dim, Expr) else self.constant(dim, self.index_type)

    def argument(self, dim: Dim) -> Block:
        """`dim` as an argument. A constant factor stays in the text, so that Triton sees the alignment."""
        factor = math.gcd(_ALIGNMENT, *dims.terms(dim).values())
        rest = dim // factor
        if rest not in self.sizes:
            self.sizes.append(rest)
        size = self.let(f"size{self.sizes.index(rest)}.to({_triton_type(self.index_type)})", self.index_type)
        return size if factor == 1 else size * factor

    def program_ids(self, grid: Sequence[Dim]) -> list[Block]:
        """This program's coordinates in a grid with these extents. The last changes fastest."""
        flat_id = self.let(f"tl.program_id(0).to({_triton_type(self.index_type)})", self.index_type)
        return self.unravel(flat_id, grid)

    def unravel(self, index: Block, extents: Sequence[Dim]) -> list[Block]:
        """As `numpy.unravel_index`."""
        if not extents:
            return []
        inner: list[Block] = []
        for extent in reversed(extents[1:]):
            divisor = self.dim(1 if extent == 0 else extent)
            if extent == 1:
                inner.insert(0, index.like(0))
            else:
                inner.insert(0, index.remainder(divisor))
                index = index / divisor
        return [index, *inner]

    def lanes(self, shape: BlockShape, axis: int) -> Block:
        """0, 1, 2 and so on along one axis of a block."""
        spread = ", ".join(":" if i == axis else "None" for i in range(len(shape)))
        own = tuple(length if i == axis else 1 for i, length in enumerate(shape))
        return self.let(f"tl.arange(0, {shape[axis]})[{spread}]", int32, own).to(self.index_type)

    def variable(self, first: Block) -> LoopVariable:
        return LoopVariable(first)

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
        self._in_scope = self._in_scope.new_child()
        yield
        self._in_scope = self._in_scope.parents

    def load(self, x: Strided, offset: Block, mask: Block | None) -> Block:
        """Where the mask is false, the bits are 0."""
        address, shape = self._access(x, offset, mask)
        arguments = address if mask is None else f"{address}, {mask.broadcast_to(shape)}, 0"
        stored = self.let(f"tl.load({arguments})", stored_type(x.dtype), shape)
        return stored.to(bool_) if x.dtype == bool_ else stored.bits_as(x.dtype)

    def store(
        self, x: Strided, offset: Block, mask: Block | None, value: Block, atomic: str | None = None
    ) -> None:
        """`atomic` combines it with what is there: "add", "max" or "min"."""
        assert value.dtype == x.dtype
        address, shape = self._access(x, offset, mask)
        value = (value.to(dtypes.uint8) if x.dtype == bool_ else value).broadcast_to(shape)
        operands = f"{address}, {value}, {None if mask is None else mask.broadcast_to(shape)}"
        self.line(f'tl.atomic_{atomic}({operands}, sem="relaxed")' if atomic else f"tl.store({operands})")

    def fail_if(self, bad: Block, fault: int, value: Block) -> None:
        """If any lane is bad, writes the fault's number and a bad lane's value to the two status words.

        `fault` counts this launch's faults from 0. The first fault of a call wins.
        """
        self.can_fault = True
        with self.when(bad.to(int32).max_of_all() > 0):
            number = self.let(f"first_fault.to(tl.int64) + {fault}", int64)
            earlier_fault = self.assign(f"tl.atomic_cas(status, {number.like(0)}, {number})", int64)
            with self.when(earlier_fault.equals(0)):
                bad_value = bad.select(value.to(int64), -(1 << 63)).max_of_all()
                self.line(f"tl.store(status + 1, {bad_value})")

    def _access(self, x: Strided, offset: Block, mask: Block | None) -> tuple[str, BlockShape]:
        """The expression for these addresses, and its shape.

        A kernel takes the address of the whole buffer, and the view's offset apart. A padded window starts
        outside its buffer, and Triton would refuse such a pointer.
        """
        self.tensors.append(x)
        if x.buffer not in self.buffers:
            self.buffers.append(x.buffer)
        self.index_bounds += [dims.product(x.buffer.type.shape), x.offset]
        offset = offset if x.offset == 0 else offset + self.argument(x.offset)
        shape = offset.shape if mask is None else np.broadcast_shapes(offset.shape, mask.shape)
        return f"tensor{self.buffers.index(x.buffer)} + {offset.broadcast_to(shape)}", shape
