"""The block sizes of the attention template: the largest that fit the chip's shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.dots import LEAST_SIDE, factor_types, least_depth
from opkiln.backends.gpu.tiles import block_length
from opkiln.graph import DType

_QUERIES, _KEYS, _WIDEST_HEAD = 64, 64, 128
_KEY_BYTES = 128


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    depth: int
    """Of a query or a key."""
    columns: int
    """Of a value."""
    stages: int
    """How many blocks of keys are in flight."""


def choose_blocks(
    chip: Chip, q: Strided, k: Strided, v: Strided, weight_type: DType, operands: Sequence[Strided]
) -> Blocks:
    """`weight_type` is what the values are multiplied by. `operands` have the shape of the scores."""
    (queries, depth), (keys, columns) = q.shape[-2:], v.shape[-2:]
    key_size, value_size = _factor_size(chip, q.dtype, k.dtype), _factor_size(chip, weight_type, v.dtype)

    def shared_bytes(blocks: Blocks) -> int:
        """An upper estimate: Triton keeps each operand of a product there, and each load once a stage."""
        query_bytes = blocks.queries * blocks.depth * key_size
        weight_bytes = blocks.queries * blocks.keys * value_size
        stage_bytes = blocks.keys * (blocks.depth * key_size + blocks.columns * value_size)
        for x in operands:
            rows = 1 if x.strides[-2] == 0 else blocks.queries
            stage_bytes += rows * (1 if x.strides[-1] == 0 else blocks.keys) * x.dtype.itemsize
        if isinstance(depth, int) and depth <= blocks.depth:
            return blocks.stages * stage_bytes + query_bytes + weight_bytes
        return blocks.stages * (stage_bytes + query_bytes) + weight_bytes

    largest = Blocks(
        queries=block_length(queries, _QUERIES, LEAST_SIDE),
        keys=block_length(keys, min(_KEY_BYTES // k.dtype.itemsize, _KEYS), LEAST_SIDE),
        depth=block_length(depth, _WIDEST_HEAD, least_depth(q.dtype)),
        columns=block_length(columns, _WIDEST_HEAD, LEAST_SIDE),
        stages=chip.stages,
    )
    for blocks in _shrinking(largest):
        if shared_bytes(blocks) <= chip.shared_bytes:
            break
    return blocks


def _shrinking(blocks: Blocks) -> Iterator[Blocks]:
    """Fewer queries come last, since each block of them reads all the keys and values again."""
    yield blocks
    yield (blocks := replace(blocks, stages=min(blocks.stages, 2)))
    while blocks.keys > LEAST_SIDE:
        yield (blocks := replace(blocks, keys=blocks.keys // 2))
    yield (blocks := replace(blocks, stages=1))
    while blocks.queries > LEAST_SIDE:
        yield (blocks := replace(blocks, queries=blocks.queries // 2))


def _factor_size(chip: Chip, left: DType, right: DType) -> int:
    types = factor_types(chip, left, right)
    assert types is not None
    return types[0].itemsize
