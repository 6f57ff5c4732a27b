"""Finds large float weights that the model stores narrow, and packs them without widening them."""

from dataclasses import replace

import numpy as np

from opkiln import ops
from opkiln.backends.cpu.lowering.packed import PackedMatMul, packed_matmul
from opkiln.backends.cpu.microkernels.base import ProductSpec
from opkiln.backends.cpu.microkernels.choice import MANY_COLUMNS, multiplies
from opkiln.backends.cpu.microkernels.coded_weights import CodedWeights
from opkiln.backends.cpu.target import Target
from opkiln.graph import Value, current, dims, dtypes
from opkiln.graph.evaluate import evaluate
from opkiln.passes.matching import spread_operands

_MIN_WEIGHTS = 1 << 17
"""Fewer stay in cache as float32, and are faster that way."""
_BLOCKS = 128, 64, 32, 16


def narrow_matmul(a: Value, b: Value, target: Target) -> Value | None:
    are_large_weights = b.is_constant and b.rank == 2 and dims.example(b.size) >= _MIN_WEIGHTS
    if not are_large_weights or dtypes.arithmetic_type(b.dtype) != dtypes.float32:
        return None
    return _with_half_weights(a, b, target) or _with_coded_weights(a, b, target)


def _with_half_weights(a: Value, b: Value, target: Target) -> Value | None:
    if b.dtype == dtypes.float32 and (before_cast := spread_operands(b, ops.Cast)):
        (b,) = before_cast
    if b.dtype not in (dtypes.float16, dtypes.bfloat16) or not multiplies(target, dtypes.float32, b.dtype):
        return None
    return packed_matmul(ops.widen(a), b, target)


def _with_coded_weights(a: Value, b: Value, target: Target) -> Value | None:
    if b.dtype != dtypes.float32 or not (operands := spread_operands(b, ops.Dequantize)):
        return None
    codes, scales, zeros = operands
    if not dtypes.is_integer(codes.dtype) or codes.dtype.itemsize > 1:
        return None
    micro = CodedWeights.fitted(target, ProductSpec(dtypes.float32, codes.dtype, MANY_COLUMNS))
    block = _block_size([scales, zeros], [size for size in _BLOCKS if micro.takes_block(size)])
    if block is None:
        return None
    micro = replace(micro, bits=4 if _fits_four_bits(codes) else 8, block=block)
    return current().apply(PackedMatMul(micro, b.shape[1]), a, micro.pack_codes(codes, scales, zeros))


def _block_size(parameters: list[Value], sizes: list[int]) -> int | None:
    """The most consecutive rows that always share their scales and zero points."""
    changes = np.zeros(dims.example(parameters[0].shape[0]) + 1, bool)
    changes[-1] = True
    for array in map(evaluate, parameters):
        changes[1:-1] |= (array[1:] != array[:-1]).any(1)
    return next((size for size in sizes if not (np.flatnonzero(changes) % size).any()), None)


def _fits_four_bits(codes: Value) -> bool:
    low, high = dtypes.finite_range(codes.dtype)
    return high - low < 16 or (low == 0 and evaluate(codes).max() < 16)
