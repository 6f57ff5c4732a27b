"""Pooling with windows too large for `depthwise` to unroll. Channels are in the lanes."""

from dataclasses import dataclass

from opkiln import ops
from opkiln.backends.common.arithmetic import functions
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.cpu.codegen.emitter import Emitter, ceildiv
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter, Store
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.windows import lines, window_arguments
from opkiln.graph import DType, dims
from opkiln.ops.reduction import identity


@dataclass(frozen=True)
class PoolKernel(Kernel):
    epilogue: Epilogue
    dtype: DType
    function: str

    @property
    def name(self) -> str:
        return f"pool {self.function}"

    def emit(self, k: Emitter, args: Arguments) -> None:
        epilogue = EpilogueEmitter(self.epilogue, k, args)
        start, dilation = identity(self.function, self.dtype), args.dilations[-1]
        for line, first, begin, end in lines(k, args, self.dtype, *args.share(epilogue.row_count)):
            for index, row in epilogue.rows(first + begin, first + end):
                corner = (index - first) * args.strides[-1] - args.before[-1]
                inside = corner + ceildiv((-corner).max(0), dilation) * dilation
                beyond = (corner + args.size[-1] * dilation).min(args.space[-1])
                for span in epilogue.spans():
                    total = k.variable(k.constant(start, self.dtype, span.lanes))
                    for cells, exists in line.image_rows():
                        for at in k.range(inside, exists.select(beyond, inside), dilation):
                            cell = cells + at * args.image_strides[-1]
                            total.value = functions.apply(self.function, total.value, cell[span])
                    row.store(span, total.value)


def launch_pool(store: Store, op: ops.Pool, image: Strided) -> Launch:
    sized = store.epilogue()
    cycles = sized.rows * (60 + dims.product(op.size) * 3 * dims.ceildiv(sized.columns, sized.epilogue.lanes))
    return sized.launch(
        PoolKernel(sized.epilogue, image.dtype, op.function),
        sized.rows,
        cycles,
        **window_arguments(op, image),
    )
