"""The kernel that is nothing but a formula: fused arithmetic, gathers, and copies between layouts."""

from dataclasses import dataclass

from opkiln.backends.cpu.codegen.emitter import Emitter, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.kernels.sink import Sink, SinkEmitter, Store
from opkiln.backends.cpu.kernels.turned import launch_turned
from opkiln.backends.cpu.launch import Launch
from opkiln.graph import dims

_PIECE = 2048
"""Long rows are cut into pieces of this many columns, so that threads can share one."""
_STRIDED_PIECE = 64
"""Where columns are strided, a piece is narrow enough for its lines to stay cached from row to row."""


def _piece(sink: Sink) -> int:
    return _STRIDED_PIECE if any(x.column_step is None for x in sink.tensors) else _PIECE


@dataclass(frozen=True)
class Elementwise(Kernel):
    sink: Sink

    def emit(self, k: Emitter, args: Arguments) -> None:
        sink, piece = SinkEmitter(self.sink, k, args), _piece(self.sink)
        rows = sink.row_count
        first, last = args.share(ceildiv(sink.columns, piece) * rows)
        for strip in k.range(first // rows, ceildiv(last, rows)):
            start = strip * piece
            for _, row in sink.rows((first - strip * rows).max(0), (last - strip * rows).min(rows)):
                for span in sink.spans(start, (start + piece).min(sink.columns)):
                    row.store(span)


def launch_elementwise(store: Store) -> Launch:
    if turned := launch_turned(store):
        return turned
    bound = store.bind(columns="merged")
    piece = _piece(bound.sink)
    lane_by_lane = bound.rows * bound.columns if piece == _STRIDED_PIECE else 0
    return bound.launch(
        Elementwise(bound.sink), bound.rows * dims.ceildiv(bound.columns, piece), lane_by_lane
    )


@dataclass(frozen=True)
class Iota(Kernel):
    sink: Sink

    def emit(self, k: Emitter, args: Arguments) -> None:
        sink = SinkEmitter(self.sink, k, args)
        row = sink.row(k.constant(0))
        for span in sink.spans():
            row.store(span, span.index + k.lane_numbers(span.lanes))


def launch_iota(store: Store) -> Launch:
    bound = store.bind()
    return bound.launch(Iota(bound.sink), 1)
