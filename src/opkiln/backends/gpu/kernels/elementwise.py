"""Kernels that are nothing but a formula: fused arithmetic, gathers, and copies between layouts."""

from opkiln.backends.common.contraction import distance
from opkiln.backends.common.scheduling.steps import WriteDims
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Source
from opkiln.backends.gpu.tiles import Tile, block_length, stretch_of
from opkiln.graph import dims, dtypes

_LINE, _SQUARE = 1024, 32


def launch_elementwise(chip: Chip, store: FormulaStore, counts: bool = False) -> Launch:
    """With `counts`, the formula is given each element's index."""
    result = store.result
    order = sorted(
        range(len(result.shape)), key=lambda axis: (result.shape[axis] != 1, -distance(result.strides[axis]))
    )
    across = _dense_in_an_operand(store, order)
    if across is not None:  # a square tile, so that both loads and stores are coalesced
        order.insert(-1, order.pop(order.index(across)))
    store = store.viewed(lambda x: x.transposed(order))
    shape = store.result.shape
    parts = [shape] if across is None else [shape[:-1], shape[-1:]]
    block = tuple(block_length(dims.product(part), _LINE if across is None else _SQUARE) for part in parts)
    grid = [dims.ceildiv(dims.product(part), length) for part, length in zip(parts, block, strict=True)]

    def emit(s: Source) -> None:
        tile = Tile(
            *(
                stretch_of(parts[axis], at * block[axis], block, axis)
                for axis, at in enumerate(s.program(grid))
            )
        )
        tile.store(store, tile.axes[0].index.to(dtypes.int64) if counts else None)

    launch = Launch("iota" if counts else "elementwise", chip, dims.product(grid), emit, store.faults)
    launch.is_local = store.is_local
    return launch


def _dense_in_an_operand(store: FormulaStore, order: list[int]) -> int | None:
    """The axis that an operand runs along, if that is not the one that the result does."""
    shape = store.result.shape
    strided = [x for x in store.operands if order and x.strides[order[-1]] not in (0, 1)]
    return next(
        (axis for x in strided for axis in order[:-1] if x.strides[axis] == 1 and shape[axis] != 1), None
    )


def launch_write_dims(chip: Chip, step: WriteDims) -> Launch:
    """As a kernel, it can be part of a CUDA graph."""

    def emit(s: Source) -> None:
        for index, element in enumerate(step.elements):
            s.store(step.target, s.dim(index), None, s.dim(element).to(dtypes.int64))

    return Launch("shape", chip, min(len(step.elements), 1), emit)
