"""The register-tiled product that matmul and convolution share.

Vocabulary:

    depth   the axis that is summed over, in *words*: one float, or all that one lane multiplies at once
    panel   `width` columns of the right-hand matrix, packed as [depth, width] so that it streams
    tile    `height` rows by `width` columns of sums, all held in registers

It is called with (table, rows, taps, depth, shift, panel, panel_step, sums, sums_step, ahead, ahead_step):

    for r in range(rows):
        left = concatenate(memory[table[r * taps + t] + shift][:depth] for t in range(taps))
        sums[r * sums_step :][:width] = left @ panel

The left-hand matrix is reached through a table of row addresses, so a convolution needs no im2col copy:
each tap of the window is one more address. Steps are in bytes. As it goes, the routine prefetches from
`ahead`, `ahead_step` bytes for each word of depth, and it returns how far that got.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite import ir

from opkiln.backends.cpu.codegen.emitter import Emitter, Index, Routine, Variable
from opkiln.backends.cpu.codegen.values import BFLOAT, Pointer, Reg, call
from opkiln.backends.cpu.target import Target
from opkiln.graph import Dim, DType, dims, dtypes
from opkiln.ops.linear import sum_type
from opkiln.system.memory import CACHE_LINE

Step = Callable[[list[Reg], Reg, int], None]
"""Multiplies a row of the panel with the left-hand words at an index plus a constant offset."""

_UNROLL = 4
_MAX_HEIGHT = 8
"""Each row of a tile keeps its address in a general register."""


@dataclass(frozen=True)
class Microkernel(Routine):
    dtype: DType
    """Of the left-hand matrix."""
    lanes: int
    vectors: int
    height: int
    left_step: int = 1
    """Words between neighbours in a row of the left-hand matrix."""
    accumulates: bool = False
    """Whether it adds to the sums that are there. Its panels were then just packed, and need no prefetch."""
    saves_panel: bool = False
    """Whether it sums just one whole tile, and writes the panel to `ahead` as it has widened it."""

    @property
    def widened(self) -> "Microkernel | None":
        """If the panels are narrow: the microkernel for one that has been saved."""
        return None

    @property
    def sum_type(self) -> DType:
        return sum_type(self.dtype)

    @property
    def word(self) -> int:
        """Elements of depth in one lane."""
        return self.sum_type.itemsize // self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panel_step(self) -> int:
        return self.width * self.sum_type.itemsize

    def ahead_step(self, rows: Dim) -> Dim:
        """The pace at which the next panel arrives just as this many rows are done with the present one."""
        return dims.minimum(dims.ceildiv(self.panel_step, dims.ceildiv(rows, self.height)), CACHE_LINE)

    def call(
        self,
        k: Emitter,
        table: Pointer,
        rows: Reg,
        depth: Reg,
        panel: Pointer,
        sums: Pointer,
        *,
        taps: Index = 1,
        shift: Index = 0,
        panel_step: Index | None = None,
        sums_step: Index | None = None,
        ahead: tuple[Reg, Reg] | None = None,
    ) -> Reg:
        """Steps default to those of a packed panel and of dense sums. `ahead` is the address and the step."""
        panel_step = self.panel_step if panel_step is None else panel_step
        sums_step = self.width * self.sum_type.itemsize if sums_step is None else sums_step
        return k.call(
            self, table, rows, taps, depth, shift, panel, panel_step, sums, sums_step, *(ahead or (panel, 0))
        )

    def parameter_count(self) -> int:
        return 11

    def define(self, k: Emitter) -> None:
        rows, ahead = k.parameters[1], k.variable(k.parameters[-2])
        if self.saves_panel:
            self._tile(k, k.constant(0), self.height, ahead)
            return
        whole = rows - rows % self.height
        for first in k.range(0, whole, self.height):
            self._tile(k, first, self.height, ahead)
        for height in range(1, self.height):
            with k.when((rows - whole).equals(height)):
                self._tile(k, whole, height, ahead)
        with k.when(k.constant(1, dtypes.bool_)):
            k.return_(ahead.value)

    def columns(self, k: Emitter, address: Reg) -> list[Reg]:
        """One row of the panel."""
        return [Pointer(address, self.sum_type).load(v * self.lanes, self.lanes) for v in range(self.vectors)]

    def walk(self, k: Emitter, right: Variable, height: int, step: Step) -> None:
        """Calls `step` for each word of one tap's depth, moving `right` through the panel."""
        depth, panel_step = k.parameters[3], k.parameters[6]
        done = k.constant(0)
        # A larger tile hides the cost of the loop by itself, and int16's temporaries would spill.
        unrolls = height == self.height and height * self.vectors <= 16 and self.word != 2
        for unroll in (_UNROLL, 1) if unrolls else (1,):
            stop = depth & -unroll
            for index in k.range(done, stop, unroll):
                for offset in range(unroll):
                    step(self.columns(k, right.value), index, offset)
                    right.value += panel_step
            done = stop

    def _tile(self, k: Emitter, first: Reg, height: int, ahead: Variable) -> None:
        table, _, taps, _, shift, panel, _, sums, sums_step, _, ahead_step = k.parameters
        dtype, lanes = self.sum_type, self.lanes
        tile = [[k.variable(k.constant(0, dtype, lanes)) for _ in range(self.vectors)] for _ in range(height)]
        right = k.variable(panel)

        def step(lefts: list[Pointer], columns: list[Reg], index: Reg, offset: int) -> None:
            if self.saves_panel:
                for v, column in enumerate(columns):
                    Pointer(ahead.value, dtype).store(v * lanes, column)
                ahead.value += self.width * dtype.itemsize
            elif not self.accumulates:
                Pointer(ahead.value, dtype).prefetch(level=2)
                ahead.value += ahead_step
            for left, row in zip(lefts, tile, strict=True):
                word = (left + offset * self.left_step)[index * self.left_step].splat(lanes)
                for column, total in zip(columns, row, strict=True):
                    total.value = multiply_add(k.target, self.word, word, column, total.value)

        for tap in k.range(taps):
            addresses = Pointer(table, dtypes.int64) + (first * taps + tap)
            lefts = [Pointer(addresses[taps * r] + shift, dtype) for r in range(height)]
            self.walk(k, right, height, partial(step, lefts))
        for r, row in enumerate(tile):
            for v, total in enumerate(row):
                line = Pointer(sums + (first + r) * sums_step, dtype)
                line.store(
                    v * lanes, total.value + line.load(v * lanes, lanes) if self.accumulates else total.value
                )


def multiply_add(target: Target, word: int, left: Reg, right: Reg, total: Reg) -> Reg:
    """Adds to each lane of `total` the products of the `word` elements that the others hold there."""
    if word == 1:
        return left.fma(right, total)
    bits = 8 * target.vector_bytes
    if total.is_float:
        pairs = ir.VectorType(BFLOAT, 2 * total.lanes)
        a, b = (x.like(x.builder.bitcast(x.ir, pairs)) for x in (left, right))
        return _intrinsic(f"x86.avx512bf16.dpbf16ps.{bits}", total, total, a, b)
    if word == 4:
        name = "aarch64.neon.sdot.v4i32.v16i8" if target.byte_dot == "sdot" else f"x86.avx512.vpdpbusd.{bits}"
        return _intrinsic(name, total, total, left.bits_as(dtypes.int8), right.bits_as(dtypes.int8))
    a, b = left.bits_as(dtypes.int16), right.bits_as(dtypes.int16)
    if target.is_x86:
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return total + _intrinsic(f"x86.{name}", total, a, b)
    products = a.to(dtypes.int32) * b.to(dtypes.int32)
    return total + products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def _intrinsic(name: str, like: Reg, *operands: Reg) -> Reg:
    return like.like(call(like.builder, f"llvm.{name}", like.ir.type, *(x.ir for x in operands)))


@dataclass(frozen=True)
class DotMicrokernel(Microkernel):
    """For a panel of one column, which would leave all lanes but one idle: the depth is in the lanes."""

    def _tile(self, k: Emitter, first: Reg, height: int, ahead: Variable) -> None:
        table, _, taps, depth, shift, panel, _, sums, sums_step, _, _ = k.parameters
        lanes = k.target.lanes(self.dtype)
        totals = [k.variable(k.constant(0, self.dtype, lanes)) for _ in range(height)]
        for tap in k.range(taps):
            addresses = Pointer(table, dtypes.int64) + (first * taps + tap)
            lefts = [Pointer(addresses[taps * r] + shift, self.dtype) for r in range(height)]
            for span in k.spans(0, depth, lanes):
                column = (Pointer(panel, self.dtype) + tap * depth)[span]
                for left, total in zip(lefts, totals, strict=True):
                    total.value = left[span].fma(column, total.value)
        for r, total in enumerate(totals):
            Pointer(sums + (first + r) * sums_step, self.dtype)[0] = total.value.fold(operator.add)


def choose_microkernel(target: Target, dtype: DType, columns: Dim, depth: Dim = 0) -> Microkernel:
    """The widest tile that the registers hold, unless a narrower one wastes fewer of the columns."""
    lanes = target.lanes(dtype)
    if dtypes.is_float(dtype) and dims.at_most(4 * columns, lanes) and dims.at_most(lanes * columns, depth):
        return DotMicrokernel(dtype, lanes=1, vectors=1, height=4)
    vectors = target.registers // 8
    if isinstance(columns, int):
        # A narrow tile loads more for each multiplication, which costs about a quarter of a vector's work.
        vectors = min(range(vectors, 0, -1), key=lambda n: -(-columns // (n * lanes)) * (n + 0.25))
    spare = vectors + (1 if dtype.itemsize > 2 or target.byte_dot else 2)
    height = min((target.registers - spare) // vectors, _MAX_HEIGHT)
    return Microkernel(dtype, lanes, vectors, 6 if height == 7 else 4 if height == 5 else height)
