"""Typed registers and pointers over `llvmlite.ir`. A `Reg` is a scalar or a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from opkiln.backends.common.arithmetic.lanes import Lanes
from opkiln.graph import DType, dtypes

POINTER = ir.PointerType()
I32 = ir.IntType(32)
_FLOATS = {dtypes.float32: ir.FloatType(), dtypes.float64: ir.DoubleType()}
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and_", "and_"),
    "|": ("", "or_", "or_"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARISONS = "fcmp_ordered", "icmp_signed", "icmp_unsigned"
_FLOAT, _SIGNED, _UNSIGNED = range(3)
"""The columns of those two tables, which name methods of llvmlite's builder."""
_INTRINSICS = {
    "fma": "fmuladd",
    **{name: name for name in ("fabs", "copysign", "sqrt", "floor", "ceil", "rint")},
}
"""Any other function is a call of the C library for each lane."""


def llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    scalar = _FLOATS.get(dtype) or ir.IntType(1 if dtype == dtypes.bool_ else 8 * dtype.itemsize)
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


class _BFloatType(ir.Type):
    """LLVM's bfloat16, which llvmlite lacks. Only intrinsics take it."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()


def _mangle(type: ir.Type) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{_mangle(type.element)}"
    return "p0" if isinstance(type, ir.PointerType) else type.intrinsic_name


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an intrinsic or an external function, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [x.type for x in arguments]), name)
    return builder.call(function, arguments)


class _Splat(ir.FormattedConstant):
    """A vector constant in LLVM's short form, which is much quicker to print and parse than every lane."""

    def __init__(self, scalar: ir.Constant, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(scalar.type, lanes), f"splat ({scalar})"


def literal(builder: ir.IRBuilder, number: Any, dtype: DType, lanes: int = 1) -> Reg:
    if dtype in _FLOATS:
        spelled: Any = float(dtype.type(number))
    elif dtype.kind in "iub":
        spelled = int(number)
    else:
        spelled = int(np.array(number, dtype).view(f"u{dtype.itemsize}"))
    scalar = ir.Constant(llvm_type(dtype), spelled)
    return Reg(builder, scalar if lanes == 1 else _Splat(scalar, lanes), dtype, lanes, number)


@dataclass(eq=False, slots=True)
class Reg(Lanes):
    builder: ir.IRBuilder
    ir: ir.Value
    dtype: DType
    lanes: int = 1
    known: Any = None

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize * self.lanes

    def like(self, number: ir.Value | float) -> Reg:
        """An LLVM value, or a number, with this register's type."""
        if isinstance(number, ir.Value):
            return Reg(self.builder, number, self.dtype, self.lanes)
        return literal(self.builder, number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Reg:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.known is not None:
            return literal(self.builder, self.known, self.dtype, lanes)
        empty = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = self.builder.insert_element(empty, self.ir, I32(0))
        zeros = ir.Constant(ir.VectorType(I32, lanes), None)
        return Reg(self.builder, self.builder.shuffle_vector(first, empty, zeros), self.dtype, lanes)

    def unify(self, *others: Reg | float) -> list[Reg]:
        """This register and the others, all of one width."""
        regs = [self, *(x if isinstance(x, Reg) else literal(self.builder, x, self.dtype) for x in others)]
        lanes = max(x.lanes for x in regs)
        return [x.splat(lanes) for x in regs]

    def operate(self, symbol: str, other: Reg | float) -> Reg:
        a, b = self.unify(other)
        kind = _FLOAT if a.is_float else _SIGNED if a.is_signed else _UNSIGNED
        if symbol in _INSTRUCTIONS:
            return a.like(getattr(a.builder, _INSTRUCTIONS[symbol][kind])(a.ir, b.ir))
        compare = getattr(a.builder, _COMPARISONS[kind])
        return Reg(a.builder, compare(symbol, a.ir, b.ir), dtypes.bool_, a.lanes)

    def __floordiv__(self, other: Reg | int) -> Reg:
        """For indices, which are never negative; so is `%`."""
        a, b = self.unify(other)
        return a.like(a.builder.udiv(a.ir, b.ir))

    def __mod__(self, other: Reg | int) -> Reg:
        a, b = self.unify(other)
        return a.like(a.builder.urem(a.ir, b.ir))

    def math(self, name: str, *others: Reg | float) -> Reg:
        if name == "neg":
            return self.like(self.builder.fneg(self.ir))
        if name in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[name], *others)
        operands = self.unify(*others)
        x = operands[0]
        scalar = llvm_type(x.dtype)
        if x.dtype == dtypes.float32:
            name += "f"
        lanes = [call(x.builder, name, scalar, *(y.lane(i).ir for y in operands)) for i in range(x.lanes)]
        if x.lanes == 1:
            return x.like(lanes[0])
        vector = ir.Constant(x.ir.type, ir.Undefined)
        for i, lane in enumerate(lanes):
            vector = x.builder.insert_element(vector, lane, I32(i))
        return x.like(vector)

    def intrinsic(self, name: str, *others: Reg | float) -> Reg:
        """One of LLVM's lane-wise intrinsics whose operands and result share a type."""
        regs = self.unify(*others)
        type = regs[0].ir.type
        return regs[0].like(call(self.builder, f"llvm.{name}.{_mangle(type)}", type, *(x.ir for x in regs)))

    def instruction(self, name: str, *operands: Reg) -> Reg:
        """A processor's intrinsic with a result of this type. LLVM aborts if the target lacks it."""
        return self.like(call(self.builder, f"llvm.{name}", self.ir.type, *(x.ir for x in operands)))

    def select(self, if_true: Reg | float, if_false: Reg | float) -> Reg:
        typed = if_true if isinstance(if_true, Reg) else if_false
        assert isinstance(typed, Reg)
        _, a, b = typed.splat(max(typed.lanes, self.lanes)).unify(if_true, if_false)
        return a.like(self.builder.select(self.ir, a.ir, b.ir))

    def bits_as(self, dtype: DType) -> Reg:
        """The same bits; the number of lanes changes with the width of the type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Reg(self.builder, self.builder.bitcast(self.ir, llvm_type(dtype, lanes)), dtype, lanes)

    def to(self, dtype: DType) -> Reg:
        if dtype == self.dtype:
            return self
        if dtype == dtypes.bool_:
            return ~self.equals(0)
        if dtypes.float16 in (self.dtype, dtype):
            return self._to_or_from_half(dtype)
        type = llvm_type(dtype, self.lanes)
        value = self.ir if type == self.ir.type else self._conversion_to(dtype)(self.ir, type)
        return Reg(self.builder, value, dtype, self.lanes)

    def _conversion_to(self, dtype: DType) -> Callable[[ir.Value, ir.Type], ir.Value]:
        builder, grows = self.builder, dtype.itemsize > self.dtype.itemsize or self.dtype == dtypes.bool_
        if self.is_float and dtype in _FLOATS:
            return builder.fpext if grows else builder.fptrunc
        if self.is_float:
            return builder.fptosi if dtype.kind == "i" else builder.fptoui
        if dtype in _FLOATS:
            return builder.sitofp if self.is_signed else builder.uitofp
        if grows:
            return builder.sext if self.is_signed else builder.zext
        return builder.trunc

    def _to_or_from_half(self, dtype: DType) -> Reg:
        builder, type = self.builder, llvm_type(dtype, self.lanes)
        half = ir.HalfType() if self.lanes == 1 else ir.VectorType(ir.HalfType(), self.lanes)
        if self.is_float:
            return Reg(builder, builder.bitcast(builder.fptrunc(self.ir, half), type), dtype, self.lanes)
        return Reg(builder, builder.fpext(builder.bitcast(self.ir, half), type), dtype, self.lanes)

    def lane(self, index: Reg | int) -> Reg:
        if self.lanes == 1:
            return self
        position = index.ir if isinstance(index, Reg) else I32(index)
        return Reg(self.builder, self.builder.extract_element(self.ir, position), self.dtype)

    def shuffle(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        """Lanes picked from this register followed by `other`."""
        if len(picks) == 1:
            return self.lane(picks[0])
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        second = self if other is None else other
        return Reg(
            self.builder, self.builder.shuffle_vector(self.ir, second.ir, mask), self.dtype, len(picks)
        )

    def fold(self, combine: Callable[[Reg, Reg], Reg]) -> Reg:
        """Combine all lanes into a scalar, pairwise."""
        x = self
        while x.lanes > 1:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        return x

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        packed = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Reg(self.builder, self.builder.icmp_unsigned("!=", packed, packed.type(0)), dtypes.bool_)


@dataclass(frozen=True)
class Span:
    """The lanes of one vector step that starts at `index`. In a loop's tail, only those in `mask` exist."""

    index: Reg
    lanes: int
    mask: Reg | None = None

    def or_else(self, value: Reg, other: Reg | float) -> Reg:
        """`value`, with `other` in the lanes that do not exist."""
        return value if self.mask is None else self.mask.select(value, other)


@dataclass(eq=False, slots=True)
class Pointer:
    """An address with an element type. `p[i]` is one element, and `p[span]` a vector."""

    address: Reg
    dtype: DType

    def __add__(self, elements: Reg | int) -> Pointer:
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype)

    @property
    def _stored(self) -> DType:
        return dtypes.uint8 if self.dtype == dtypes.bool_ else self.dtype

    def at(self, index: Reg | int = 0) -> ir.Value:
        builder = self.address.builder
        offset = index.ir if isinstance(index, Reg) else ir.IntType(64)(index)
        return builder.gep(
            builder.inttoptr(self.address.ir, POINTER), [offset], source_etype=llvm_type(self._stored)
        )

    def load(self, index: Reg | int = 0, lanes: int = 1, mask: Reg | None = None) -> Reg:
        """Lanes that `mask` leaves out read as 0. A vector of indices gathers."""
        builder, type = self.address.builder, llvm_type(self._stored, lanes)
        if isinstance(index, Reg) and index.lanes > 1:
            places, mask = self._places(index, mask)
            name = f"llvm.masked.gather.{_mangle(type)}.{_mangle(places.type)}"
            value = call(builder, name, type, places, I32(1), mask.ir, ir.Constant(type, None))
        elif mask is None:
            value = builder.load(self.at(index), typ=type, align=1)
        else:
            name = f"llvm.masked.load.{_mangle(type)}.p0"
            value = call(builder, name, type, self.at(index), I32(1), mask.ir, ir.Constant(type, None))
        return Reg(builder, value, self._stored, lanes).to(self.dtype)

    def store(self, index: Reg | int, value: Reg, mask: Reg | None = None) -> None:
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        builder, stored = self.address.builder, value.to(self._stored).ir
        if isinstance(index, Reg) and index.lanes > 1:
            places, mask = self._places(index, mask)
            name = f"llvm.masked.scatter.{_mangle(stored.type)}.{_mangle(places.type)}"
            call(builder, name, ir.VoidType(), stored, places, I32(1), mask.ir)
        elif mask is None:
            builder.store(stored, self.at(index), align=1)
        else:
            name = f"llvm.masked.store.{_mangle(stored.type)}.p0"
            call(builder, name, ir.VoidType(), stored, self.at(index), I32(1), mask.ir)

    def __getitem__(self, place: Span | Reg | int) -> Reg:
        return (
            self.load(place.index, place.lanes, place.mask) if isinstance(place, Span) else self.load(place)
        )

    def __setitem__(self, place: Span | Reg | int, value: Reg | float) -> None:
        value = value if isinstance(value, Reg) else literal(self.address.builder, value, self.dtype)
        if isinstance(place, Span):
            self.store(place.index, value.splat(place.lanes), place.mask)
        else:
            self.store(place, value)

    def prefetch(self, index: Reg | int = 0, level: int = 1) -> None:
        """Ask for a line in the cache of that level. The address need not be valid."""
        call(
            self.address.builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            self.at(index),
            I32(0),
            I32(4 - level),
            I32(1),
        )

    def _places(self, indices: Reg, mask: Reg | None) -> tuple[ir.Value, Reg]:
        builder = self.address.builder
        addresses = self.address + indices * self.dtype.itemsize
        places = builder.inttoptr(addresses.ir, ir.VectorType(POINTER, indices.lanes))
        return places, literal(builder, 1, dtypes.bool_, indices.lanes) if mask is None else mask


def transpose(rows: list[Reg]) -> list[Reg]:
    """Of a square of registers, by interleaving its halves once for each bit of the side."""
    side, half = len(rows), len(rows) // 2
    picks = [
        [lane + part for lane in range(start, start + half) for part in (0, side)] for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        rows = [rows[i].shuffle(pick, rows[i + half]) for i in range(half) for pick in picks]
    return rows
