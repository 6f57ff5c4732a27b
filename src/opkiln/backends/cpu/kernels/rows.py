"""Kernels that need a whole row before they can store any of it: softmax and normalisation."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, round_down
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel, real_argument
from opkiln.backends.cpu.codegen.values import Pointer, Reg, Span
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Row, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.graph import DType
from opkiln.system.memory import CACHE_LINE

_CHAINS = 4
"""Independent running results, enough to hide the latency of an addition."""


def combine_along(
    k: Emitter,
    count: Reg,
    start: Reg,
    combine: Callable[[Reg, Reg], Reg],
    element: Callable[[Span], Reg],
    has_no_tail: bool = False,
) -> Reg:
    """`combine` over `element(span)` for `count` columns. `start` is the identity, as a vector."""
    lanes = start.lanes
    chains = [k.variable(start) for _ in range(_CHAINS)]
    bulk = round_down(count, lanes * _CHAINS)
    for index in k.range(0, bulk, lanes * _CHAINS):
        for i, chain in enumerate(chains):
            chain.value = combine(chain.value, element(Span(index + i * lanes, lanes)))
    total = k.variable(combine(*(combine(a.value, b.value) for a, b in (chains[:2], chains[2:]))))
    for span in k.spans(bulk, count, lanes, has_no_tail):
        total.value = combine(total.value, span.or_else(element(span), start))
    return total.value.fold(combine)


@dataclass(frozen=True)
class SoftmaxKernel(Kernel):
    epilogue: Epilogue
    dtype: DType
    stores_each_element_once = True

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        zero = k.constant(0, self.dtype, epilogue.lanes)
        powers = Pointer(args.scratch(), self.dtype)
        for _, row in epilogue.my_rows():
            (x,) = row.sources
            top = combine_along(
                k, epilogue.columns, zero.like(-np.inf), Reg.max, x.__getitem__, self.epilogue.has_no_tail
            )
            running = k.variable(zero)
            for span in epilogue.spans():
                power = functions.exp_of_nonpositive(x[span] - top)
                powers.store(span.index, power)
                running.value += span.or_else(power, 0)
            factor = 1 / running.value.fold(operator.add)
            for span in epilogue.spans():
                row.store(span, powers[span] * factor)


@dataclass(frozen=True)
class LogSoftmaxKernel(Kernel):
    """The largest term, 1, stays out of the sum, so that a dominant class keeps its small loss."""

    epilogue: Epilogue
    dtype: DType
    stores_each_element_once = True

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        zero = k.constant(0, self.dtype, epilogue.lanes)
        for _, row in epilogue.my_rows():
            (x,) = row.sources
            top = combine_along(
                k, epilogue.columns, zero.like(-np.inf), Reg.max, x.__getitem__, self.epilogue.has_no_tail
            )
            others, ties = k.variable(zero), k.variable(zero)
            for span in epilogue.spans():
                shifted = span.or_else(x[span] - top, -np.inf)
                others.value += shifted.equals(0).select(0, functions.exp_of_nonpositive(shifted))
                ties.value += shifted.equals(0).to(self.dtype)
            rest = others.value.fold(operator.add) + (ties.value.fold(operator.add) - 1)
            logarithm = functions.apply("log1p", rest)
            for span in epilogue.spans():
                row.store(span, x[span] - top - logarithm)


def launch_softmax(store: Store, op: ops.Softmax, x: Strided) -> Launch:
    sized = store.epilogue([x])
    scratch = sized.columns * x.dtype.itemsize + CACHE_LINE
    return sized.launch(
        (LogSoftmaxKernel if op.log else SoftmaxKernel)(sized.epilogue, x.dtype),
        sized.rows,
        sized.rows * (sized.columns + 60),
        scratch,
    )


@dataclass(frozen=True)
class NormalizeKernel(Kernel):
    """The variance is taken around the mean, in a second pass: E[x^2] - E[x]^2 would cancel."""

    epilogue: Epilogue
    dtype: DType
    center: bool
    stores_each_element_once = True

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        zero = k.constant(0, self.dtype, epilogue.lanes)
        count = epilogue.columns.to(self.dtype)
        epsilon = args.real("epsilon", self.dtype)

        def mean(element: Callable[[Span], Reg]) -> Reg:
            total = combine_along(k, epilogue.columns, zero, operator.add, element, self.epilogue.has_no_tail)
            return total / count

        def normalize(row: Row) -> None:
            (x,) = row.sources
            # Summing differences from the first element keeps the mean exact when it dwarfs the spread.
            first = x[0] if self.center else zero
            rest = mean(lambda span: x[span] - first) if self.center else zero

            def squared_deviation(span: Span) -> Reg:
                deviation = x[span] - first - rest
                return deviation * deviation

            scale = 1 / (mean(squared_deviation) + epsilon).intrinsic("sqrt")
            for span in epilogue.spans():
                row.store(span, (x[span] - first - rest) * scale)

        for _, row in epilogue.my_rows():
            normalize(row)


def launch_normalize(store: Store, op: ops.Normalize, x: Strided) -> Launch:
    sized = store.epilogue([x])
    kernel = NormalizeKernel(sized.epilogue, x.dtype, op.center)
    cycles = sized.rows * (sized.columns // 4 + 80)  # three sweeps, and a square root for each row
    return sized.launch(kernel, sized.rows, cycles, epsilon=real_argument(op.epsilon))
