"""The block sizes of the attention template: the largest that fit the chip's shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.dots import MIN_DOT_SIDE, factor_types, min_dot_depth
from opkiln.backends.gpu.tiles import block_length
from opkiln.graph import DType

_MAX_QUERIES = 64
_MAX_KEYS = 64
_MAX_HEAD_SIZE = 128
_KEY_BYTES = 128


@dataclass(frozen=True)
class AttentionBlocks:
    queries: int
    keys: int
    depth: int
    """How many elements of each query and key."""
    columns: int
    """How many elements of each value."""
    stages: int
    """The depth of Triton's pipeline: how many blocks of keys are loaded ahead."""


def choose_blocks(
    chip: Chip, q: Strided, k: Strided, v: Strided, weight_type: DType, operands: Sequence[Strided]
) -> AttentionBlocks:
    """`weight_type` is what the values are multiplied by. `operands` have the shape of the scores."""
    (queries, depth), (keys, columns) = q.shape[-2:], v.shape[-2:]
    key_size, value_size = _factor_size(chip, q.dtype, k.dtype), _factor_size(chip, weight_type, v.dtype)

    def shared_bytes(blocks: AttentionBlocks) -> int:
        """An upper estimate: Triton keeps each operand of a product there, and each load once a stage."""
        query_bytes = blocks.queries * blocks.depth * key_size
        weight_bytes = blocks.queries * blocks.keys * value_size
        stage_bytes = blocks.keys * (blocks.depth * key_size + blocks.columns * value_size)
        for x in operands:
            rows = 1 if x.strides[-2] == 0 else blocks.queries
            width = 1 if x.strides[-1] == 0 else blocks.keys
            stage_bytes += rows * width * x.dtype.itemsize
        if isinstance(depth, int) and depth <= blocks.depth:  # the queries are loaded only once
            return blocks.stages * stage_bytes + query_bytes + weight_bytes
        return blocks.stages * (stage_bytes + query_bytes) + weight_bytes

    largest = AttentionBlocks(
        queries=block_length(queries, _MAX_QUERIES, MIN_DOT_SIDE),
        keys=block_length(keys, min(_KEY_BYTES // k.dtype.itemsize, _MAX_KEYS), MIN_DOT_SIDE),
        depth=block_length(depth, _MAX_HEAD_SIZE, min_dot_depth(q.dtype)),
        columns=block_length(columns, _MAX_HEAD_SIZE, MIN_DOT_SIDE),
        stages=chip.stages,
    )
    for blocks in _candidates(largest):
        if shared_bytes(blocks) <= chip.shared_bytes:
            break
    return blocks


def _candidates(blocks: AttentionBlocks) -> Iterator[AttentionBlocks]:
    """Ever smaller blocks. The queries shrink last, since each block of them reads all keys and values."""
    yield blocks
    blocks = replace(blocks, stages=min(blocks.stages, 2))
    yield blocks
    while blocks.keys > MIN_DOT_SIDE:
        blocks = replace(blocks, keys=blocks.keys // 2)
        yield blocks
    blocks = replace(blocks, stages=1)
    yield blocks
    while blocks.queries > MIN_DOT_SIDE:
        blocks = replace(blocks, queries=blocks.queries // 2)
        yield blocks


def _factor_size(chip: Chip, left: DType, right: DType) -> int:
    types = factor_types(chip, left, right)
    assert types is not None
    return types[0].itemsize
