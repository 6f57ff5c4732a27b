"""Reading a tensor's quantization parameters."""

import math

import tflite
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.mobile.tensors import Encoding
from opkiln.frontends.tflite import fields
from opkiln.frontends.tflite.schema import vector
from opkiln.frontends.tflite.syntax import OMITTED, BlockQuantization
from opkiln.graph import DType, dtypes

# The members of the union `QuantizationDetails`.
_BLOCKWISE = 2
_OTHER_DETAILS = {1: "CustomQuantization", 3: "MultiAxisQuantization"}
# The fields of `BlockwiseQuantization`, a table that the `tflite` package lacks.
_SCALES, _ZERO_POINTS, _BLOCK_SIZE, _BLOCK_SHAPE = range(4)


def read_encoding(
    dtype: DType, shape: tuple[int, ...], found: tflite.QuantizationParameters | None
) -> Encoding:
    if found:
        fields.refuse_from(found._tab, fields.known_count("QuantizationParameters"), "QuantizationParameters")
    scales = vector(found.ScaleAsNumpy()) if found else ()
    if not found or not any(scales) or not dtypes.is_integer(dtype):
        return Encoding(dtype)
    zero_points = vector(found.ZeroPointAsNumpy()) or (0,)
    if not all(0 <= scale < math.inf for scale in scales):
        raise ModelError("its scales must be finite and not negative")
    low, high = dtypes.finite_range(dtype)
    if len(zero_points) not in (1, len(scales)) or not low <= min(zero_points) <= max(zero_points) <= high:
        raise ModelError(f"its zero points do not fit its scales and the type {dtype}")
    if len(scales) == 1:
        return Encoding(dtype, scales, zero_points)
    # Some converters give a bias the quantized dimension of its filters.
    axis = found.QuantizedDimension() if len(shape) > 1 else 0
    if not 0 <= axis < len(shape) or shape[axis] != len(scales):
        raise ModelError(f"its {len(scales)} scales do not fit axis {axis} of its shape {list(shape)}")
    return Encoding(dtype, scales, zero_points, axis)


def read_blocks(rank: int, found: tflite.QuantizationParameters | None) -> BlockQuantization | None:
    if not found or not found.DetailsType() or not (table := found.Details()):
        return None
    if found.DetailsType() != _BLOCKWISE:
        kind = _OTHER_DETAILS.get(found.DetailsType(), f"quantization of kind {found.DetailsType()}")
        raise UnsupportedError(f"{kind} is not supported")
    fields.refuse_from(table, _BLOCK_SHAPE + 1, "BlockwiseQuantization")
    size = fields.integer(table, _BLOCK_SIZE)
    block_shape = fields.integers(table, _BLOCK_SHAPE)
    if block_shape and block_shape != (1,) * (rank - 1) + (size,):
        raise UnsupportedError("a block_shape that differs from its block_size is not supported")
    # Quantizers that have no zero points write -1, or leave the field out.
    return BlockQuantization(
        fields.integer(table, _SCALES), fields.integer(table, _ZERO_POINTS) or OMITTED, size
    )
