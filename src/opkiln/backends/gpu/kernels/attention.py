"""The attention template, as in FlashAttention: the scores never leave the registers.

A program holds one block of queries, and walks over the keys a block at a time. It keeps an *online softmax*:
the largest score so far and the sum of the weights, which it rescales whenever a larger score turns up.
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
from opkiln.backends.gpu.source import Block, KernelWriter
from opkiln.backends.gpu.tiles import Axis, Tile, block_axis, block_starts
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
    batch = store.result.shape[:-2]
    queries, columns = store.result.shape[-2:]
    keys, depth = k.shape[-2:]
    q, k, v = (x.stretched((*batch, *x.shape[-2:])) for x in (q, k, v))
    k = k.transposed([*range(len(batch)), len(batch) + 1, len(batch)])
    operands = tuple(x.stretched((*batch, queries, keys)) for x in operands)
    weight_type = _weight_type(op.score_type, v.dtype, store.result.dtype)
    blocks = choose_blocks(chip, q, k, v, weight_type, operands)
    query_shape, key_shape = (blocks.queries, blocks.depth), (blocks.depth, blocks.keys)
    score_shape, value_shape = (blocks.queries, blocks.keys), (blocks.keys, blocks.columns)
    result_shape = blocks.queries, blocks.columns
    grid = dims.product(batch), dims.ceildiv(queries, blocks.queries), dims.ceildiv(columns, blocks.columns)

    def emit(writer: KernelWriter) -> None:
        head_id, query_id, column_id = writer.program_ids(grid)
        head = Axis(batch, head_id)
        query_axis = block_axis((queries,), query_id * blocks.queries, result_shape, 0)
        column_axis = block_axis((columns,), column_id * blocks.columns, result_shape, 1)

        def score_blocks() -> Iterator[tuple[Block, Block]]:
            """A loop over the blocks of keys, which gives the first key and the scores of each."""
            for first_key in writer.range(writer.dim(0), writer.dim(keys), blocks.keys):
                key_axis = block_axis((keys,), first_key, score_shape, 1)
                scores = writer.variable(writer.constant(0, float32, score_shape))
                for start in block_starts(writer, depth, blocks.depth):
                    left = Tile(head, query_axis, block_axis((depth,), start, query_shape, 1)).load(q)
                    right = Tile(head, block_axis((depth,), start, key_shape, 0), key_axis).load(k)
                    left, right = left.broadcast_to(query_shape), right.broadcast_to(key_shape)
                    scores.value = dot(left, right, scores.value)
                tile = Tile(head, query_axis, key_axis)
                loads = (writer.load(x, *tile.locate(x.strides)) for x in operands)
                adjusted = _adjusted(scores.value, op, loads)
                yield first_key, Tile(key_axis).padded(adjusted, -np.inf)

        def load_values(first_key: Block) -> Block:
            key_axis = block_axis((keys,), first_key, value_shape, 0)
            return Tile(head, key_axis, column_axis).load(v).broadcast_to(value_shape)

        softmax = _OnlineSoftmax(writer, blocks.queries)
        total = writer.variable(writer.constant(0, float32, result_shape))
        if op.score_type == float32:
            for first_key, scores in score_blocks():
                weights, rescale = softmax.add(scores)
                summed = total.value * rescale
                for part in _for_tensor_cores(weights, weight_type):
                    summed = dot(part, load_values(first_key), summed)
                total.value = summed
            result = total.value / softmax.sum.value
        else:
            # The model rounds the finished weights to 16 bits, so a first pass must find their sum.
            for _, scores in score_blocks():
                softmax.add(scores)
            for first_key, scores in score_blocks():
                weights = convert.convert(softmax.final(scores), op.score_type, chip)
                total.value = dot(weights, load_values(first_key), total.value)
            result = total.value
        is_zero = ~(softmax.sum.value > 0) if op.zero_nan else writer.dim(keys).equals(0)
        Tile(head, query_axis, column_axis).store(store, is_zero.select(0, result))

    return Launch("attention", chip, dims.product(grid), emit, store.faults, stages=blocks.stages)


class _OnlineSoftmax:
    def __init__(self, writer: KernelWriter, rows: int) -> None:
        self._max = writer.variable(writer.constant(-np.inf, float32, (rows, 1)))
        self.sum = writer.variable(writer.constant(0, float32, (rows, 1)))

    def add(self, scores: Block) -> tuple[Block, Block]:
        """Returns their weights, not yet divided by the sum, and the factor that rescales earlier weights."""
        old_max = self._max.value
        new_max = old_max.max(scores.reduce("max", 1))
        self._max.value = new_max
        shift = new_max.equals(-np.inf).select(
            0, new_max
        )  # a row that is all masked so far must not give NaN
        weights, rescale = _exp(scores - shift), _exp(old_max - shift)
        self.sum.value = self.sum.value * rescale + weights.reduce("sum", 1)
        return weights, rescale

    def final(self, scores: Block) -> Block:
        """Their normalised weights, once all scores have been added."""
        return _exp(scores - self._max.value) * (1 / self.sum.value)


def _adjusted(scores: Block, op: StoredAttention, operands: Iterator[Block]) -> Block:
    """The scores after the model's scalings, biases and masks, rounded wherever the model rounds."""

    def rounded(x: Block) -> Block:
        return convert.as_factor(x, op.score_type, x.writer.chip)

    scores = rounded(scores)
    for adjustment in op.adjustments:
        operand = convert.widen(next(operands), scores.writer.chip)
        if adjustment in ("mul", "add"):
            scores = rounded(scores * operand if adjustment == "mul" else scores + operand)
        else:
            other = convert.widen(next(operands), scores.writer.chip)
            scores = operand.select(scores, other) if adjustment == "keep" else operand.select(other, scores)
    return scores


def _exp(x: Block) -> Block:
    """The hardware's fast exponential. It errs most on very negative scores, whose weights are negligible."""
    return (x * math.log2(math.e)).math("exp2")


def _weight_type(scores: DType, values: DType, result: DType) -> DType:
    """The type in which the weights meet the values."""
    if scores != float32:
        return scores
    if values == float32 or result.itemsize > 2:
        return float32
    return dtypes.float16 if values in dtypes.FLOAT8 else values


def _for_tensor_cores(weights: Block, dtype: DType) -> list[Block]:
    """The weights as a sum of blocks of that type.

    Rounding them to 16 bits would show in the result, so a second block holds the rounding error.
    """
    if dtype == float32:
        return [weights]
    chip = weights.writer.chip
    coarse = convert.convert(weights, dtype, chip)
    return [coarse, convert.convert(weights - convert.widen(coarse, chip), dtype, chip)]
