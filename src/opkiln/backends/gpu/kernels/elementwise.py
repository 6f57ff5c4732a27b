"""Kernels that are nothing but a formula: fused arithmetic, gathers, and copies between layouts."""

from opkiln.backends.common.nests import distance
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.steps import WriteDims
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import KernelWriter
from opkiln.backends.gpu.tiles import Tile, block_axis, block_length
from opkiln.graph import dims, dtypes

_FLAT_BLOCK = 1024
_TRANSPOSE_SIDE = 32


def launch_elementwise(chip: Chip, store: FormulaStore, is_iota: bool = False) -> Launch:
    """With `is_iota`, the formula is given each element's index."""
    order = _memory_order(store.result)
    operand_axis = _transposed_operand_axis(store, order)
    if operand_axis is not None:
        order.remove(operand_axis)
        order.insert(-1, operand_axis)
    store = store.viewed(lambda x: x.transposed(order))
    shape = store.result.shape
    if operand_axis is None:
        parts, most = [shape], _FLAT_BLOCK
    else:  # a square tile, so that both loads and stores are coalesced
        parts, most = [shape[:-1], shape[-1:]], _TRANSPOSE_SIDE
    block = tuple(block_length(dims.product(part), most) for part in parts)
    grid = [dims.ceildiv(dims.product(part), length) for part, length in zip(parts, block, strict=True)]

    def emit(writer: KernelWriter) -> None:
        ids = writer.program_ids(grid)
        axes = [block_axis(part, ids[axis] * block[axis], block, axis) for axis, part in enumerate(parts)]
        Tile(*axes).store(store, axes[0].index.to(dtypes.int64) if is_iota else None)

    launch = Launch("iota" if is_iota else "elementwise", chip, dims.product(grid), emit, store.faults)
    launch.may_overwrite = store.overwritable()
    return launch


def _memory_order(x: Strided) -> list[int]:
    """The axes of length 1, and then the others from the largest stride to the smallest."""
    return sorted(range(len(x.shape)), key=lambda axis: (x.shape[axis] != 1, -distance(x.strides[axis])))


def _transposed_operand_axis(store: FormulaStore, order: list[int]) -> int | None:
    """The axis along which some operand is contiguous, if that is not the result's innermost axis."""
    if not order:
        return None
    *outer_axes, innermost = order
    for x in store.operands:
        if x.strides[innermost] in (0, 1):
            continue
        for axis in outer_axes:
            if x.strides[axis] == 1 and store.result.shape[axis] != 1:
                return axis
    return None


def launch_write_dims(chip: Chip, step: WriteDims) -> Launch:
    """Writes dims into a tensor. A kernel does it, not the host, so that it can be part of a CUDA graph."""

    def emit(writer: KernelWriter) -> None:
        for index, element in enumerate(step.elements):
            writer.store(step.destination, writer.dim(index), None, writer.dim(element).to(dtypes.int64))

    return Launch("shape", chip, min(len(step.elements), 1), emit)
