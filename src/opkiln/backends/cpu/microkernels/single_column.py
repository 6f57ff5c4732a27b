"""For a product with so few columns that most lanes would be idle: here the depth lies in the lanes."""

import operator
from dataclasses import dataclass

from opkiln.backends.cpu.codegen.emitter import Emitter, Variable
from opkiln.backends.cpu.codegen.values import Pointer, Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, ProductSpec
from opkiln.backends.cpu.microkernels.register_tile import Parameters, RegisterTile
from opkiln.backends.cpu.target import Target
from opkiln.graph import dims, dtypes


@dataclass(frozen=True)
class SingleColumn(RegisterTile):
    def tile(self, k: Emitter, first: Reg, height: int, ahead: Variable) -> None:
        given, lanes = Parameters(*k.parameters), k.target.lanes(self.sum_type)
        totals = [k.variable(k.constant(0, self.sum_type, lanes)) for _ in range(height)]
        for tap in k.range(given.taps):
            lefts = self.left_rows(k, first, height, tap)
            for span in k.spans(0, given.depth, lanes):
                column = (Pointer(given.panel, self.sum_type) + tap * given.depth)[span]
                for left, total in zip(lefts, totals, strict=True):
                    total.value = left[span].fma(column, total.value)
        for r, total in enumerate(totals):
            Pointer(given.sums + (first + r) * given.sums_pitch, self.sum_type)[0] = total.value.fold(
                operator.add
            )


def offer(target: Target, spec: ProductSpec) -> Microkernel | None:
    dtype, columns, depth = spec.left_type, spec.columns, spec.packed_depth
    if depth is None or dtype != spec.right_type or dtype not in (dtypes.float32, dtypes.float64):
        return None
    lanes = target.lanes(dtype)
    pays = dims.at_most(4 * columns, lanes) and dims.at_most(lanes * columns, depth)
    return SingleColumn(dtype, width=1, height=4) if pays else None
