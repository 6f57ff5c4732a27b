"""A contraction summed element by element from where its operands lie, with no scratch memory.

The lanes run along the loop that is dense in the image. If that is summed over, they are added up last.
"""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.contraction import Contraction
from opkiln.backends.common.nests import Nest, NestLoop, Role, distance, extents
from opkiln.backends.cpu.codegen.emitter import Emitter, unravel
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store, fixed_step
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.windows import is_within
from opkiln.graph import DType, dims
from opkiln.ops.linear import sum_type

_LEFT, _RIGHT = 0, 1


class _Position(NamedTuple):
    offsets: list[Reg]
    """In each operand."""
    coordinates: list[Reg]


@dataclass(frozen=True)
class Direct(Kernel):
    """Its loops are those of the result, then those summed over."""

    epilogue: Epilogue
    dtypes: tuple[DType, ...]
    round_to: tuple[DType | None, ...]
    slides: tuple[int | None, ...]
    """For each loop, the edge that it slides along."""
    kept: int
    """How many loops the result has."""
    vector_loop: int
    """The number of the loop that lies in the lanes: the result's last, or the last of all."""
    lane_steps: tuple[int | None, ...]
    """For each operand: 0, 1, or None for any other stride."""
    lanes: int

    @property
    def sum_type(self) -> DType:
        return sum_type(self.dtypes[0])

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        for number, row in epilogue.my_rows():
            position = _Position([k.constant(0)] * 2, args.edge_starts)
            for loop, index in enumerate(unravel(number, args.lengths[: self.kept - 1])):
                position = self._moved(args, position, loop, index)
            for span in epilogue.spans():
                start = self._moved(args, position, self.kept - 1, span.index)
                total = self._sum(k, args, start, self.kept, span)
                row.store(span, total if self.vector_loop < self.kept else total.fold(operator.add))

    def _moved(self, args: Arguments, position: _Position, loop: int, index: Reg) -> _Position:
        strides = args.left_strides[loop], args.right_strides[loop]
        return _Position(
            [offset + index * stride for offset, stride in zip(position.offsets, strides, strict=True)],
            [
                at + index * args.slide_steps[loop] if edge == self.slides[loop] else at
                for edge, at in enumerate(position.coordinates)
            ],
        )

    def _sum(self, k: Emitter, args: Arguments, position: _Position, loop: int, span: Span) -> Reg:
        """Each loop has a sum of its own, so that long ones lose fewer digits."""
        if loop == len(self.slides):
            return self._product(k, args, position, span)
        total, in_lanes = k.variable(k.constant(0, self.sum_type, self.lanes)), loop == self.vector_loop
        for step in k.spans(0, args.lengths[loop], self.lanes if in_lanes else 1):
            moved = self._moved(args, position, loop, step.index)
            total.value += self._sum(k, args, moved, loop + 1, step if in_lanes else span)
        return total.value

    def _product(self, k: Emitter, args: Arguments, position: _Position, span: Span) -> Reg:
        inside = []
        for edge, (at, length) in enumerate(zip(position.coordinates, args.edge_lengths, strict=True)):
            if edge == self.slides[self.vector_loop]:
                at += k.lane_numbers(self.lanes) * args.slide_steps[self.vector_loop]
            inside.append(is_within(at, length))
        left = self._factor(k, args, _LEFT, position, span, inside)
        right = self._factor(k, args, _RIGHT, position, span, [])
        return span.or_else((left * right).splat(self.lanes), 0)

    def _factor(
        self, k: Emitter, args: Arguments, operand: int, position: _Position, span: Span, inside: list[Reg]
    ) -> Reg:
        """It is zero wherever one of `inside` is false."""
        source, offset = Pointer(args.operands[operand], self.dtypes[operand]), position.offsets[operand]
        step = self.lane_steps[operand]
        if step == 0 and not inside:
            stored = source[offset]
        else:
            masks = inside if span.mask is None else [*inside, span.mask]
            mask = reduce(operator.and_, masks).splat(self.lanes) if masks else None
            if step != 1:
                strides = args.left_strides if operand == _LEFT else args.right_strides
                offset += k.lane_numbers(self.lanes) * strides[self.vector_loop]
            stored = source.load(offset, self.lanes, mask)
        return convert.as_factor(stored, self.round_to[operand], k.target).to(self.sum_type)


def launch_direct(store: Store, op: Contraction, nest: Nest) -> Launch:
    lanes = min(store.target.lanes(term.dtype) for term in store.formula)

    def merit(loop: NestLoop) -> tuple[float, ...]:
        """For lying in the lanes: above all, the lanes in use for each load. A gather counts as several."""
        gathers = sum(stride not in (0, 1) for stride in (loop.left, loop.right))
        if loop.left == 0 and nest.edges:  # a broadcast that needs a mask
            gathers += 1
        used = min(dims.typical(loop.extent), lanes)
        (result_stride,) = nest.along([loop], store.result).strides
        return used / (1 + lanes / 4 * gathers), loop.role is not Role.SUM, -distance(result_stride)

    one_pass = NestLoop(Role.BOTH, 1)
    best = max((*nest.loops, one_pass), key=merit)
    others = sorted((loop for loop in nest.loops if loop is not best), key=lambda loop: -distance(loop.left))
    kept = [loop for loop in others if loop.role is not Role.SUM]
    summed = [loop for loop in others if loop.role is Role.SUM]
    sums_lanes = best.role is Role.SUM
    if sums_lanes:
        kept.append(one_pass)
        summed.append(best)
    else:
        kept.append(best)
    loops = kept + summed
    sized = store.viewed(partial(nest.along, kept)).epilogue(lanes=1 if sums_lanes else lanes)
    kernel = Direct(
        sized.epilogue,
        dtypes=(nest.left.dtype, nest.right.dtype),
        round_to=op.round_to,
        slides=tuple(loop.slide.axis if loop.slide else None for loop in loops),
        kept=len(kept),
        vector_loop=len(loops if sums_lanes else kept) - 1,
        lane_steps=(fixed_step(best.left), fixed_step(best.right)),
        lanes=lanes,
    )
    return sized.launch(
        kernel,
        sized.rows,
        cycles=dims.product(extents(loops)) * 4 // lanes,
        operands=(nest.left, nest.right),
        lengths=extents(loops),
        left_strides=[loop.left for loop in loops],
        right_strides=[loop.right for loop in loops],
        slide_steps=[loop.slide.step if loop.slide else 0 for loop in loops],
        edge_starts=[edge.start for edge in nest.edges],
        edge_lengths=[edge.length for edge in nest.edges],
    )
