"""The attention template: a block of queries meets each block of keys, and the scores stay in registers.

The softmax is taken as the keys go by, rescaling what has been summed whenever a larger score turns up.
"""

import math
from collections.abc import Iterator

import numpy as np

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.attention_blocks import choose_blocks
from opkiln.backends.gpu.kernels.dots import dot
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.legalize import StoredAttention
from opkiln.backends.gpu.source import Block, Source
from opkiln.backends.gpu.tiles import Axis, Tile, starts, stretch_of
from opkiln.graph import DType, dims, dtypes
from opkiln.graph.dtypes import float32


def launch_attention(
    chip: Chip,
    store: FormulaStore,
    op: StoredAttention,
    q: Strided,
    k: Strided,
    v: Strided,
    *operands: Strided,
) -> Launch:
    (*leading, queries, columns), (keys, depth) = store.result.shape, k.shape[-2:]
    batch = tuple(leading)
    q, k, v = (x.stretched((*batch, *x.shape[-2:])) for x in (q, k, v))
    k = k.transposed([*range(len(batch)), len(batch) + 1, len(batch)])
    operands = tuple(x.stretched((*batch, queries, keys)) for x in operands)
    weight_type = _weight_type(op.score_type, v.dtype, store.result.dtype)
    blocks = choose_blocks(chip, q, k, v, weight_type, operands)
    tall, many, deep, wide = blocks.queries, blocks.keys, blocks.depth, blocks.columns
    grid = dims.product(batch), dims.ceildiv(queries, tall), dims.ceildiv(columns, wide)

    def emit(s: Source) -> None:
        number, down, across = s.program(grid)
        head, my_queries = Axis(batch, number), stretch_of((queries,), down * tall, (tall, 1), 0)
        my_columns = stretch_of((columns,), across * wide, (1, wide), 1)

        def each_block_of_keys() -> Iterator[tuple[Block, Block]]:
            """Its start, and its scores."""
            for start in s.range(s.dim(0), s.dim(keys), many):
                some_keys = stretch_of((keys,), start, (1, many), 1)
                scores = s.variable(s.constant(0, float32, (tall, many)))
                for first in starts(s, depth, deep):
                    left = Tile(head, my_queries, stretch_of((depth,), first, (1, deep), 1)).load(q)
                    right = Tile(head, stretch_of((depth,), first, (deep, 1), 0), some_keys).load(k)
                    scores.value = dot(
                        left.stretched((tall, deep)), right.stretched((deep, many)), scores.value
                    )
                tile = Tile(head, my_queries, some_keys)
                adjusted = _adjusted(scores.value, op, (s.load(x, *tile.locate(x.strides)) for x in operands))
                yield start, Tile(some_keys).or_else(adjusted, -np.inf)

        def values(start: Block) -> Block:
            return (
                Tile(head, stretch_of((keys,), start, (many, 1), 0), my_columns)
                .load(v)
                .stretched((many, wide))
            )

        softmax, total = _RunningSoftmax(s, tall), s.variable(s.constant(0, float32, (tall, wide)))
        if op.score_type == float32:
            for start, scores in each_block_of_keys():
                weights, fading = softmax.add(scores)
                summed = total.value * fading
                for part in _for_tensor_cores(weights, weight_type):
                    summed = dot(part, values(start), summed)
                total.value = summed
            result = total.value / softmax.sum.value
        else:  # the model rounds its weights, so they must be final first
            for _, scores in each_block_of_keys():
                softmax.add(scores)
            for start, scores in each_block_of_keys():
                weights = convert.convert(softmax.final(scores), op.score_type, chip)
                total.value = dot(weights, values(start), total.value)
            result = total.value
        is_zero = ~(softmax.sum.value > 0) if op.zero_nan else s.dim(keys).equals(0)
        Tile(head, my_queries, my_columns).store(store, is_zero.select(0, result))

    return Launch("attention", chip, dims.product(grid), emit, store.faults, stages=blocks.stages)


class _RunningSoftmax:
    def __init__(self, s: Source, rows: int) -> None:
        self._top, self.sum = (s.variable(s.constant(first, float32, (rows, 1))) for first in (-np.inf, 0))

    def add(self, scores: Block) -> tuple[Block, Block]:
        """Their weights, not yet divided by the sum, and the factor by which all earlier ones shrink."""
        before = self._top.value
        self._top.value = top = before.max(scores.along("max", 1))
        shift = top.equals(-np.inf).select(0, top)
        weights, fading = _exp(scores - shift), _exp(before - shift)
        self.sum.value = self.sum.value * fading + weights.along("sum", 1)
        return weights, fading

    def final(self, scores: Block) -> Block:
        return _exp(scores - self._top.value) * (1 / self.sum.value)


def _adjusted(scores: Block, op: StoredAttention, operands: Iterator[Block]) -> Block:
    def rounded(x: Block) -> Block:
        return convert.as_factor(x, op.score_type, x.source.chip)

    scores = rounded(scores)
    for adjustment in op.adjustments:
        operand = convert.widen(next(operands), scores.source.chip)
        if adjustment in ("mul", "add"):
            scores = rounded(scores * operand if adjustment == "mul" else scores + operand)
        else:
            other = convert.widen(next(operands), scores.source.chip)
            scores = operand.select(scores, other) if adjustment == "keep" else operand.select(other, scores)
    return scores


def _exp(x: Block) -> Block:
    """The hardware's own: its error grows with the argument, where the weight no longer counts."""
    return (x * math.log2(math.e)).math("exp2")


def _weight_type(scores: DType, values: DType, result: DType) -> DType:
    """The type in which the weights meet the values."""
    if scores != float32:
        return scores
    if values == float32 or result.itemsize > 2:
        return float32
    return dtypes.float16 if values in dtypes.FLOAT8 else values


def _for_tensor_cores(weights: Block, dtype: DType) -> list[Block]:
    """Blocks that add up to the weights. One 16-bit block would show in a narrow result; two do not."""
    if dtype == float32:
        return [weights]
    chip = weights.source.chip
    coarse = convert.convert(weights, dtype, chip)
    return [coarse, convert.convert(weights - convert.widen(coarse, chip), dtype, chip)]
