"""A contraction summed element by element from where its operands lie, with no scratch memory.

The lanes run along the loop that is dense in the image. If that is summed over, they are added up last.
"""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.contraction import Contraction, Nest, NestLoop, Role, distance, extents
from opkiln.backends.cpu.codegen.emitter import Emitter, unravel
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.windows import is_within
from opkiln.graph import DType, dims
from opkiln.ops.linear import sum_type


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
    in_lanes: int
    """The result's last loop, or the last of all."""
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
                row.store(span, total if self.in_lanes < self.kept else total.fold(operator.add))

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
        total, in_lanes = k.variable(k.constant(0, self.sum_type, self.lanes)), loop == self.in_lanes
        for step in k.spans(0, args.lengths[loop], self.lanes if in_lanes else 1):
            moved = self._moved(args, position, loop, step.index)
            total.value += self._sum(k, args, moved, loop + 1, step if in_lanes else span)
        return total.value

    def _product(self, k: Emitter, args: Arguments, position: _Position, span: Span) -> Reg:
        numbers = k.lane_numbers(self.lanes)
        tests = [
            is_within(
                at + numbers * args.slide_steps[self.in_lanes] if edge == self.slides[self.in_lanes] else at,
                length,
            )
            for edge, (at, length) in enumerate(zip(position.coordinates, args.edge_lengths, strict=True))
        ]
        factors = []
        for side, (dtype, step, offset) in enumerate(
            zip(self.dtypes, self.lane_steps, position.offsets, strict=True)
        ):
            masks = [*(() if side else tests), *([] if span.mask is None else [span.mask])]
            mask = reduce(operator.and_, masks).splat(self.lanes) if masks else None
            source = Pointer(args.operands[side], dtype)
            if step == 0 and (side or not tests):
                stored = source[offset]
            else:
                stride = (args.left_strides, args.right_strides)[side][self.in_lanes]
                stored = source.load(offset if step == 1 else offset + numbers * stride, self.lanes, mask)
            factors.append(convert.as_factor(stored, self.round_to[side], k.target).to(self.sum_type))
        return span.or_else((factors[0] * factors[1]).splat(self.lanes), 0)


def launch_direct(store: Store, op: Contraction, nest: Nest) -> Launch:
    lanes = min(store.target.lanes(term.dtype) for term in store.formula)

    def merit(loop: NestLoop) -> tuple[float, ...]:
        """Lanes that are in use, for each load that they cost."""
        strides = [loop.left, loop.right, *nest.along([loop], store.result).strides]
        gathers = sum(stride not in (0, 1) for stride in strides[:2]) + (loop.left == 0 and bool(nest.edges))
        used = min(dims.typical(loop.extent), lanes)
        return used / (1 + lanes / 4 * gathers), loop.role is not Role.SUM, -distance(strides[2])

    single = NestLoop(Role.BOTH, 1)
    best = max((*nest.loops, single), key=merit)
    others = sorted((loop for loop in nest.loops if loop is not best), key=lambda loop: -distance(loop.left))
    kept, summed = ([loop for loop in others if (loop.role is Role.SUM) == side] for side in (False, True))
    kept, summed = ([*kept, single], [*summed, best]) if best.role is Role.SUM else ([*kept, best], summed)
    loops = kept + summed
    bound = store.viewed(partial(nest.along, kept)).bind(lanes=1 if best.role is Role.SUM else lanes)
    kernel = Direct(
        bound.epilogue,
        (nest.left.dtype, nest.right.dtype),
        op.round_to,
        tuple(loop.slide.axis if loop.slide else None for loop in loops),
        len(kept),
        len(loops if best.role is Role.SUM else kept) - 1,
        tuple(dims.example(stride) if stride in (0, 1) else None for stride in (best.left, best.right)),
        lanes,
    )
    return bound.launch(
        kernel,
        bound.rows,
        cycles=dims.product(extents(loops)) * 4 // lanes,
        operands=(nest.left, nest.right),
        lengths=extents(loops),
        left_strides=[loop.left for loop in loops],
        right_strides=[loop.right for loop in loops],
        slide_steps=[loop.slide.step if loop.slide else 0 for loop in loops],
        edge_starts=[edge.start for edge in nest.edges],
        edge_lengths=[edge.length for edge in nest.edges],
    )
