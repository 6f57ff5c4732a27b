"""Depthwise convolution and pooling, with channels in the lanes.

The window slides along a row of the image with its weights in registers. Each column of the image is
loaded once, and added to every result whose window covers it; those unfinished sums are registers too.
"""

import itertools
import operator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from opkiln.backends.common.arithmetic import functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.windows import Line, is_within, window_arguments
from opkiln.backends.cpu.lowering.channelwise import Channelwise
from opkiln.backends.cpu.microkernels.base import multiply_add
from opkiln.graph import DType, dims, dtypes
from opkiln.ops.linear import product_type
from opkiln.ops.reduction import identity


@dataclass(frozen=True)
class Depthwise(Kernel):
    epilogue: Epilogue
    function: str
    dtype: DType
    sum_type: DType
    word: int
    """How many rows of the window one lane of the weights holds."""
    size: tuple[int, ...]
    stride: int
    """Along the last spatial axis, as is `dilation`."""
    dilation: int

    @property
    def name(self) -> str:
        return "depthwise" if self.function == "conv" else f"pool {self.function}"

    def _columns(self) -> dict[int, dict[int, int]]:
        """For each column that one step loads: the tap that it is, by how many steps old the result is."""
        columns: dict[int, dict[int, int]] = {}
        for tap in range(self.size[-1]):
            age, column = divmod(tap, self.stride) if self.dilation == 1 else (0, tap * self.dilation)
            columns.setdefault(column, {})[age] = tap
        return columns

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        groups = ceildiv(epilogue.columns, epilogue.lanes)
        first, last = args.share(epilogue.row_count // args.places[-1] * groups)
        for number in k.range(first // groups, ceildiv(last, groups)):
            line, taps = Line(k, args, self.dtype, number), itertools.product(*map(range, self.size[:-1]))
            rows = [
                Pointer(exists.select(row.address, args.padding), self.dtype)
                for row, exists in map(line.image_row, taps)
            ]
            left = (first - number * groups).max(0) * epilogue.lanes
            for span in epilogue.spans(
                left, ((last - number * groups) * epilogue.lanes).min(epilogue.columns)
            ):
                self._slide(k, args, epilogue, rows, number * args.places[-1], span)

    def _slide(
        self,
        k: Emitter,
        args: Arguments,
        epilogue: EpilogueEmitter,
        rows: list[Pointer],
        first_result: Reg,
        span: Span,
    ) -> None:
        weights = []
        if self.function == "conv":
            filters = Pointer(args.filters[0], self.sum_type)
            count = -(-len(rows) // self.word) * self.size[-1]
            weights = [(filters + tap * epilogue.columns)[span] for tap in range(count)]
        columns, known, combine = (
            self._columns(),
            epilogue.column(span),
            partial(functions.apply, self.function),
        )
        nothing = k.constant(
            identity("max" if self.function == "max" else "add", self.sum_type), self.sum_type, span.lanes
        )
        unfinished = [k.variable(nothing) for _ in range(max(columns[0]))]
        for step in k.range(args.places[-1] + len(unfinished)):
            sums = [nothing, *(variable.value for variable in unfinished)]
            for column, taps in columns.items():
                at = step * self.stride + (column - args.before[-1])
                inside, offset = is_within(at, args.space[-1]), at * args.image_strides[-1]
                addresses = (inside.select((row + offset).address, args.padding) for row in rows)
                cells = [Pointer(address, self.dtype)[span] for address in addresses]
                for age, tap in taps.items():  # LLVM shares what does not depend on the tap
                    if not weights:
                        sums[age] = combine(sums[age], reduce(combine, cells))
                    for cell, weight in zip(
                        self._into_words(cells), weights[tap :: self.size[-1]], strict=False
                    ):
                        sums[age] = multiply_add(k.target, self.word, cell, weight, sums[age])
            for variable, total in zip(unfinished, sums, strict=False):
                variable.value = total
            with k.when(step >= len(unfinished), likely=True):
                epilogue.row(first_result + step - len(unfinished), known).store(span, sums[-1])

    def _into_words(self, cells: list[Reg]) -> list[Reg]:
        """Integer cells from several rows share a lane, so that one instruction multiplies them all."""
        if self.word == 1:
            return cells
        part = 4 // self.word
        fields = [
            cell.to(np.dtype(f"u{part}")).to(dtypes.int32) << 8 * part * (i % self.word)
            for i, cell in enumerate(cells)
        ]
        return [reduce(operator.or_, fields[i : i + self.word]) for i in range(0, len(fields), self.word)]


def launch_depthwise(
    store: Store, op: Channelwise, image: Strided, padding: Strided, *filters: Strided
) -> Launch:
    sum_type, word = (product_type(filters[0].dtype), filters[0].shape[-1]) if filters else (image.dtype, 1)
    bound = store.bind(lanes=store.target.lanes(sum_type))
    kernel = Depthwise(
        bound.epilogue,
        op.function,
        image.dtype,
        sum_type,
        dims.example(word),
        op.size,
        op.strides[-1],
        op.dilations[-1],
    )
    groups = dims.ceildiv(bound.columns, bound.epilogue.lanes)
    units = dims.product(store.result.shape[:-2]) * groups
    cycles = bound.rows * groups * dims.product(op.size)
    return bound.launch(
        kernel, units, cycles, padding=padding, filters=filters, **window_arguments(op, image)
    )
