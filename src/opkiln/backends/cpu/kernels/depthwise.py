"""Depthwise convolution and pooling, with channels in the lanes.

The window slides along a row of the image with its weights in registers. Each column of the image is
loaded once, and added to every result whose window covers it; those unfinished sums are registers too.

With 3 taps and a stride of 1, the column loaded at step `s` is tap 0 of result `s`, tap 1 of result `s - 1`
and tap 2 of result `s - 2`, which is then finished. A result's *age* is how many steps ago it was begun.
"""

import itertools
import math
import operator
from dataclasses import dataclass
from functools import partial, reduce

from opkiln.backends.common.arithmetic import functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, Routine, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.product import ProductKernel
from opkiln.backends.cpu.kernels.windows import Line, is_within, window_arguments
from opkiln.backends.cpu.lowering.channelwise import Channelwise
from opkiln.backends.cpu.microkernels.base import Microkernel, ProductSpec
from opkiln.backends.cpu.microkernels.choice import MANY_COLUMNS, choose_register_tile
from opkiln.backends.cpu.microkernels.register_tile import RegisterTile
from opkiln.graph import DType, dims, dtypes
from opkiln.ops.reduction import identity


@dataclass(frozen=True)
class Depthwise(ProductKernel):
    function: str
    dtype: DType
    sum_type: DType
    microkernel: RegisterTile | None
    """Supplies a convolution's multiply-add. A word of its weights holds several rows of the window."""
    size: tuple[int, ...]
    stride: int
    """Along the last spatial axis, as is `dilation`."""
    dilation: int

    @property
    def name(self) -> str:
        return "depthwise" if self.function == "conv" else f"pool {self.function}"

    def _taps_by_column(self) -> dict[int, dict[int, int]]:
        """For each column of the image that a step loads: which tap it is to the result of each age."""
        taps: dict[int, dict[int, int]] = {}
        for tap in range(self.size[-1]):
            # For a dilated window, each step loads all of its columns.
            age, column = divmod(tap, self.stride) if self.dilation == 1 else (0, tap * self.dilation)
            taps.setdefault(column, {})[age] = tap
        return taps

    def microkernels(self) -> tuple[Microkernel, ...]:
        return (self.microkernel,) if self.microkernel else ()

    def callees(self) -> tuple[Routine, ...]:
        return ()  # the multiply-add is inlined

    def emit_task(self, k: Emitter, args: Arguments, epilogue: EpilogueEmitter) -> None:
        vectors = ceildiv(epilogue.columns, epilogue.lanes)
        first, last = args.share(epilogue.row_count // args.places[-1] * vectors)
        for number in k.range(first // vectors, ceildiv(last, vectors)):
            line, rows = Line(k, args, self.dtype, number), []
            for taps in itertools.product(*map(range, self.size[:-1])):
                row, exists = line.image_row(taps)
                rows.append(Pointer(exists.select(row.address, args.padding), self.dtype))
            left = (first - number * vectors).max(0) * epilogue.lanes
            right = ((last - number * vectors) * epilogue.lanes).min(epilogue.columns)
            for span in epilogue.spans(left, right):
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
        """One line of results, for one vector of channels. `rows` are the image's under the window."""
        weights: list[Reg] = []
        if self.microkernel:
            filters = Pointer(args.filters[0], self.sum_type)
            count = math.ceil(len(rows) / self.microkernel.word) * self.size[-1]
            weights = [(filters + tap * epilogue.columns)[span] for tap in range(count)]
        taps_by_column, invariants = self._taps_by_column(), epilogue.column(span)
        start = identity("max" if self.function == "max" else "add", self.sum_type)
        begun, oldest = k.constant(start, self.sum_type, span.lanes), max(taps_by_column[0])
        unfinished = [k.variable(begun) for _ in range(oldest)]
        for step in k.range(args.places[-1] + oldest):
            sums = [begun, *(variable.value for variable in unfinished)]  # by age
            for column, taps in taps_by_column.items():
                at = step * self.stride + (column - args.before[-1])
                inside, offset = is_within(at, args.space[-1]), at * args.image_strides[-1]
                addresses = (inside.select((row + offset).address, args.padding) for row in rows)
                cells = [Pointer(address, self.dtype)[span] for address in addresses]
                for age, tap in taps.items():  # LLVM shares what does not depend on the tap
                    sums[age] = self._add_column(sums[age], cells, weights[tap :: self.size[-1]])
            for variable, total in zip(unfinished, sums[:oldest], strict=True):
                variable.value = total
            with k.when(step >= oldest, likely=True):
                epilogue.row(first_result + step - oldest, invariants).store(span, sums[oldest])

    def _add_column(self, total: Reg, cells: list[Reg], weights: list[Reg]) -> Reg:
        if self.microkernel is None:
            combine = partial(functions.apply, self.function)
            return combine(total, reduce(combine, cells))
        for word, weight in zip(_into_words(cells, self.microkernel.word), weights, strict=True):
            total = self.microkernel.multiply_add(word, weight, total)
        return total


def _into_words(cells: list[Reg], word: int) -> list[Reg]:
    """Integer cells from several rows share a lane, so that one instruction multiplies them all."""
    if word == 1:
        return cells
    field = dtypes.uint16 if word == 2 else dtypes.uint8
    shifted = [
        cell.to(field).to(dtypes.int32) << 8 * field.itemsize * (i % word) for i, cell in enumerate(cells)
    ]
    return [reduce(operator.or_, shifted[i : i + word]) for i in range(0, len(shifted), word)]


def launch_depthwise(
    store: Store, op: Channelwise, image: Strided, padding: Strided, *filters: Strided
) -> Launch:
    sum_type, micro = image.dtype, None
    if filters:
        weight_type = filters[0].dtype
        # Beside int16 weights, the image's bytes are widened as they are loaded.
        cell_type = image.dtype if weight_type.itemsize == 1 else weight_type
        micro = choose_register_tile(store.target, ProductSpec(cell_type, weight_type, MANY_COLUMNS))
        sum_type = micro.sum_type
    sized = store.epilogue(lanes=store.target.lanes(sum_type))
    kernel = Depthwise(
        sized.epilogue,
        op.function,
        image.dtype,
        sum_type,
        micro,
        op.size,
        op.strides[-1],
        op.dilations[-1],
    )
    vectors = dims.ceildiv(sized.columns, sized.epilogue.lanes)
    units = dims.product(store.result.shape[:-2]) * vectors
    cycles = sized.rows * vectors * dims.product(op.size)
    return sized.launch(
        kernel, units, cycles, padding=padding, filters=filters, **window_arguments(op, image)
    )
