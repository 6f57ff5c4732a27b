"""Reductions and scans along one axis."""

from dataclasses import dataclass, replace

from opkiln import ops
from opkiln.backends.common.arithmetic import functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.codegen.values import Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.rows import combine_along
from opkiln.graph import DType, dims
from opkiln.ops.reduction import identity

_BLOCK = 1024
"""Long sums are taken in blocks of this many terms a lane, which keeps their rounding error small."""
_VECTORS = 4


@dataclass(frozen=True)
class ReduceRows(Kernel):
    """Each result comes from consecutive elements."""

    epilogue: Epilogue
    dtype: DType
    function: str

    @property
    def name(self) -> str:
        return f"reduce {self.function}"

    def combine(self, a: Reg, b: Reg) -> Reg:
        return functions.apply(self.function, a, b)

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue, lanes = EpilogueEmitter(self.epilogue, k, args), k.target.lanes(self.dtype)
        start = k.constant(identity(self.function, self.dtype), self.dtype)
        for _, row in epilogue.my_rows():
            total = k.variable(start)
            for first in k.range(0, args.length, _BLOCK * lanes):
                count, x = (args.length - first).min(_BLOCK * lanes), row.sources[0] + first
                total.value = self.combine(
                    total.value, combine_along(k, count, start.splat(lanes), self.combine, x.__getitem__)
                )
            row.store(Span(k.constant(0), 1), total.value)


@dataclass(frozen=True)
class ReduceColumns(ReduceRows):
    """Each result comes from elements `stride` apart, so neighbouring results share vectors."""

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        lanes, width = epilogue.lanes, epilogue.lanes * _VECTORS
        start = k.constant(identity(self.function, self.dtype), self.dtype, lanes)
        totals, pieces = k.local(self.dtype, width), ceildiv(epilogue.columns, width)
        for unit in k.range(*args.share(epilogue.row_count * pieces)):
            row, left = epilogue.row(unit // pieces), unit % pieces * width
            spans = [
                Span(left + i * lanes, lanes, k.mask((epilogue.columns - left - i * lanes).max(0), lanes))
                for i in range(_VECTORS)
            ]
            for i in range(_VECTORS):
                totals.store(i * lanes, start)
            for first in k.range(0, args.length, _BLOCK):
                parts = [k.variable(start) for _ in spans]
                for step in k.range(first, (first + _BLOCK).min(args.length)):
                    for part, span in zip(parts, spans, strict=True):
                        part.value = self.combine(part.value, row.read(0, span, step * args.stride))
                for i, part in enumerate(parts):
                    totals.store(i * lanes, self.combine(totals.load(i * lanes, lanes), part.value))
            for span in epilogue.spans(left, (left + width).min(epilogue.columns)):
                row.store(span, totals.load(span.index - left, lanes))


def launch_reduce(store: Store, function: str, x: Strided, length: dims.Dim, stride: dims.Dim) -> Launch:
    """`x` has the result's shape and points at the first of the elements that make each result."""
    if stride == 1:
        sized = store.epilogue([x], columns="single")
        kernel = ReduceRows(sized.epilogue, x.dtype, function)
        return sized.launch(kernel, sized.rows, sized.rows * (length // 8 + 30), length=length)
    widest = max((term.dtype for term in store.formula), key=lambda dtype: dtype.itemsize)
    sized = store.epilogue([x], store.target.lanes(widest), "merged")
    units = sized.rows * dims.ceildiv(sized.columns, sized.epilogue.lanes * _VECTORS)
    return sized.launch(
        ReduceColumns(sized.epilogue, x.dtype, function),
        units,
        units * length * 6,
        length=length,
        stride=stride,
    )


@dataclass(frozen=True)
class ArgReduceKernel(Kernel):
    epilogue: Epilogue
    dtype: DType
    function: str

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        for _, row in epilogue.my_rows():
            (x,) = row.sources
            best, place = k.variable(x[0]), k.variable(0)
            for index in k.range(1, args.length):
                value = x[index * args.stride]
                holds = best.value >= value if self.function == "max" else best.value <= value
                with k.when(~(holds | best.value.is_nan()), likely=False):
                    best.value, place.value = value, index
            row.store(Span(k.constant(0), 1), place.value)


def launch_arg_reduce(store: Store, op: ops.ArgReduce, x: Strided) -> Launch:
    sized = store.epilogue([replace(x, shape=x.shape[:-1], strides=x.strides[:-1])], columns="single")
    kernel = ArgReduceKernel(sized.epilogue, x.dtype, op.function)
    return sized.launch(
        kernel, sized.rows, 2 * sized.rows * x.shape[-1], length=x.shape[-1], stride=x.strides[-1]
    )


@dataclass(frozen=True)
class AccumulateKernel(Kernel):
    epilogue: Epilogue
    dtype: DType
    function: str

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        for _, row in epilogue.my_rows():
            total = k.variable(k.constant(identity(self.function, self.dtype), self.dtype))
            for span in epilogue.spans():
                total.value = functions.apply(
                    self.function, total.value, row.sources[0][span.index * args.stride]
                )
                row.store(span, total.value)


def launch_accumulate(store: Store, op: ops.Accumulate, x: Strided) -> Launch:
    sized = store.epilogue([x], lanes=1)
    return sized.launch(
        AccumulateKernel(sized.epilogue, x.dtype, op.function), sized.rows, stride=x.strides[-1]
    )
