"""Copies one tile of an operand into scratch memory, in the type and order that the microkernel takes.

An element's offset is the sum of a part for its place on the tile's *side* and a part for its depth, and
so are its coordinates in an image. Each part is tabled. A vector whose lanes are neighbours in memory is
one load, and any other is gathered, so one loop serves every layout and window.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.contraction import Edge, NestLoop, extents, merged, run_length
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, ceildiv, unravel
from opkiln.backends.cpu.codegen.kernel import Arguments
from opkiln.backends.cpu.codegen.values import Pointer, Reg, transpose
from opkiln.backends.cpu.microkernels.base import Microkernel
from opkiln.graph import DType, dims
from opkiln.graph.dtypes import bfloat16, int32, int64, uint16, uint32, uint64

MAX_LENGTH = 1024
"""Of a tile along either axis, in elements."""
_SLACK = 64
_LEAST_LANES = 16
"""Short registers are filled several at a time, which spreads the cost of finding a vector."""
_AHEAD = 12
"""Lines."""
_NOWHERE = -1 << 62

Slides = tuple[int | None, ...]
"""For each loop, the edge that it slides along."""


@dataclass(frozen=True)
class Operand:
    name: str
    """The prefix of its arguments."""
    dtype: DType
    round_to: DType | None
    side: Slides
    depth: Slides
    coordinate_type: DType
    runs_along_depth: bool
    """Whether its neighbours in memory lie along the depth, and not along the side."""


def describe(
    name: str,
    x: Strided,
    round_to: DType | None,
    which: str,
    edges: Sequence[Edge],
    loops: tuple[list[NestLoop], list[NestLoop], list[NestLoop]],
    prefers_depth: bool,
) -> tuple[Operand, dict[str, Any]]:
    """The "left" or "right" operand of a nest, with its arguments. `loops` are the batch, side and depth."""
    batch, side, depth = (merged(group, which) for group in loops)
    along_side, along_depth = (min(run_length(group, which), _SLACK) for group in (side, depth))
    operand = Operand(
        name,
        x.dtype,
        round_to,
        *(tuple(loop.slide and loop.slide.axis for loop in group) for group in (side, depth)),  # type: ignore[arg-type]
        coordinate_type=int32 if all(edge.is_small for edge in edges) else int64,  # type: ignore[misc]
        runs_along_depth=prefers_depth if along_side == along_depth else along_depth > along_side,
    )
    arguments = {
        "start": x,
        "bounds": (-x.offset, dims.product(x.buffer.type.shape)),
        "edge_starts": [edge.start for edge in edges],
        "edge_lengths": [edge.length for edge in edges],
    }
    for title, group in (("batch", batch), ("side", side), ("depth", depth)):
        arguments[f"{title}_extents"] = extents(group)
        arguments[f"{title}_strides"] = [getattr(loop, which) for loop in group]
        arguments[f"{title}_slides"] = [loop.slide.step for loop in group if loop.slide]
    return operand, {f"{name}_{key}": value for key, value in arguments.items()}


@dataclass(frozen=True)
class Stretch:
    """Part of one axis of the whole matrix."""

    first: Reg
    count: Reg
    padded: Reg
    """What the microkernel reads. Beyond `count`, the last element is repeated."""


class _Table(NamedTuple):
    offsets: Pointer
    coordinates: list[Pointer]
    """One list for each edge."""


class _Line(NamedTuple):
    offset: Reg
    coordinates: list[Reg]
    ahead: Reg
    """How far on a later line lies. The processor cannot foresee that by itself."""


class Packer:
    def __init__(self, operand: Operand, micro: Microkernel, k: Emitter, args: Arguments) -> None:
        self.operand, self.micro, self.k, self._args = operand, micro, k, args
        self._side, self._depth = (
            _Table(
                k.local(int64, MAX_LENGTH + _SLACK),
                [
                    k.local(operand.coordinate_type, MAX_LENGTH + _SLACK)
                    for _ in self._argument("edge_starts")
                ],
            )
            for _ in range(2)
        )
        self._lanes = max(micro.lanes, _LEAST_LANES)
        self._runs = k.local(int64, (MAX_LENGTH + _SLACK) // self._lanes)
        """For each vector of a line, the offset of its first lane if the others follow that."""

    def choose_side(self, matrix: Reg, side: Stretch) -> None:
        indices = unravel(matrix, self._argument("batch_extents"))
        origin = sum(map(operator.mul, indices, self._argument("batch_strides")), self.k.constant(0))
        self._fill(self._side, "side", side, origin, self._argument("edge_starts"))

    def pack(self, side: Stretch, depth: Stretch, tile: Pointer, pitch: Reg, depth_last: bool) -> None:
        """To `[side, words of depth]`, or the transpose. `pitch` is the words from one line to the next."""
        k, lanes, along_depth = self.k, self.micro.lanes, self.operand.runs_along_depth
        zero = k.constant(0)
        self._fill(self._depth, "depth", depth, zero, [zero] * len(self._depth.coordinates))
        words = ceildiv(depth.count, self.micro.word)
        lines, across = (side.padded, words) if along_depth else (words, side.padded)
        if along_depth == depth_last:
            self._copy(zero, lines, side, depth, tile, pitch)
            return
        band_pitch = MAX_LENGTH + _LEAST_LANES
        band = k.local(self.micro.sum_type, lanes * band_pitch)
        for first in k.range(0, lines, lanes):
            self._copy(first, (first + lanes).min(lines), side, depth, band, k.constant(band_pitch))
            for column in k.range(0, across, lanes):
                square = transpose([band.load(column + i * band_pitch, lanes) for i in range(lanes)])
                for i, vector in enumerate(square):
                    tile.store((column + i) * pitch + first, vector)

    def _argument(self, name: str) -> Any:
        return getattr(self._args, f"{self.operand.name}_{name}")

    def _fill(self, table: _Table, axis: str, stretch: Stretch, origin: Reg, starts: list[Reg]) -> None:
        """A run of the innermost loop at a time, so that only the start of each costs divisions."""
        k, lanes = self.k, self._lanes
        lengths, strides = self._argument(f"{axis}_extents"), self._argument(f"{axis}_strides")
        steps = iter(self._argument(f"{axis}_slides"))
        slides = [(edge, 0 if edge is None else next(steps)) for edge in getattr(self.operand, axis)]
        done = k.variable(0)

        def enter(at: Reg, indices: list[Reg]) -> None:
            table.offsets.store(at, sum(map(operator.mul, indices, strides), origin).splat(lanes))
            for edge, (column, start) in enumerate(zip(table.coordinates, starts, strict=True)):
                moved = (
                    index * step for index, (own, step) in zip(indices, slides, strict=True) if own == edge
                )
                column.store(at, sum(moved, start).to(column.dtype).splat(lanes))

        with k.loop() as until:
            until(done.value >= stretch.count)
            indices = unravel(stretch.first + done.value, lengths)
            run = stretch.count - done.value
            run = run.min(lengths[-1] - indices[-1]) if lengths else run
            for index in k.range(0, run, lanes):
                inner = [i + (index + k.lane_numbers(lanes)).min(run - 1) for i in indices[-1:]]
                enter(done.value + index, indices[:-1] + inner)
            done.value += run
        for index in k.range(stretch.count, stretch.padded + lanes, lanes):
            enter(index, unravel(stretch.first + stretch.count - 1, lengths))
        if (axis == "depth") == self.operand.runs_along_depth:
            for index in k.range(0, stretch.padded, lanes):
                offsets = table.offsets.load(index, lanes)
                apart = ~offsets.equals(offsets.lane(0) + k.lane_numbers(lanes))
                broken = (apart & k.mask(stretch.count - index, lanes)).any()
                self._runs[index // lanes] = broken.select(_NOWHERE, offsets.lane(0))

    def _copy(self, first: Reg, last: Reg, side: Stretch, depth: Stretch, to: Pointer, pitch: Reg) -> None:
        k, lanes, word = self.k, self._lanes, self.micro.word
        for line in k.range(first, last):
            destination = to + (line - first) * pitch
            if self.operand.runs_along_depth:
                source = self._line(self._side, line)
                for index in k.range(0, depth.padded, lanes):
                    vector = self._fetch(source, self._depth, index)
                    if word > 1:
                        vector = k.mask(depth.count - index, lanes).select(vector, 0)
                    destination.to(vector.dtype).store(index, vector)
                continue
            sources = [self._line(self._depth, line * word + part) for part in range(word)]
            for index in k.range(0, side.padded, lanes):
                vector, *high = (self._fetch(source, self._side, index) for source in sources)
                if high:
                    upper = (line * word + 1 < depth.count).select(high[0], 0)
                    vector = (vector.to(uint32) | upper.to(uint32) << 16).bits_as(to.dtype)
                destination.store(index, vector)

    def _line(self, table: _Table, line: Reg) -> _Line:
        coordinates = [column[line].splat(self._lanes) for column in table.coordinates]
        return _Line(table.offsets[line], coordinates, table.offsets[line + _AHEAD] - table.offsets[line])

    def _fetch(self, line: _Line, table: _Table, index: Reg) -> Reg:
        """A vector of a line, as the microkernel's type or as its 16 bits."""
        k, lanes, (offset, coordinates, ahead) = self.k, self._lanes, line
        source, (lowest, size) = (
            Pointer(self._argument("start"), self.operand.dtype),
            self._argument("bounds"),
        )
        unsigned = uint32 if self.operand.coordinate_type == int32 else uint64
        tests = [
            (own + column.load(index, lanes)).to(unsigned) < length.to(unsigned)
            for own, column, length in zip(
                coordinates, table.coordinates, self._argument("edge_lengths"), strict=True
            )
        ]
        inside = reduce(operator.and_, tests) if tests else None
        stored, at = k.variable(k.constant(0, source.dtype, lanes)), offset + self._runs[index // lanes]
        # A whole vector may be loaded, padding and all, wherever it stays within the buffer.
        for whole in k.either((at - lowest).to(uint64) < (size - (lanes - 1)).max(0).to(uint64)):
            if whole:
                stored.value = source.load(at, lanes)
                source.prefetch(at + ahead)
            else:
                stored.value = source.load(offset + table.offsets.load(index, lanes), lanes, inside)
        value = convert.as_factor(stored.value, self.operand.round_to, k.target)
        if self.micro.dtype == bfloat16:
            value = (value.bits_as(uint32) >> 16).to(uint16)  # exact, as it was float8
        elif self.micro.word > 1:
            value = value.to(uint16)
        return value if inside is None else inside.select(value, 0)
