"""A constant tensor's bytes as an array."""

import itertools
import math

import numpy as np

import tflite
from opkiln.errors import ModelError
from opkiln.frontends.mobile.sparse import CompressedLevel, DenseLevel, Sparsity
from opkiln.frontends.tflite import schema
from opkiln.frontends.tflite.checks import MAX_IMPLIED_ELEMENTS
from opkiln.graph import dtypes

_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_MAX_ELEMENTS = 1 << 48
"""NumPy refuses a shape whose dims overflow, even if one of them is 0."""


def decode(
    raw: np.ndarray, type: str, shape: tuple[int, ...], sparsity: tflite.SparsityParameters | None
) -> np.ndarray:
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ModelError(f"its shape {list(shape)} is too large")
    if not sparsity:
        return _first(math.prod(shape), _elements(raw, type)).reshape(shape)
    if math.prod(filter(None, shape)) > MAX_IMPLIED_ELEMENTS:
        raise ModelError(f"its shape {list(shape)} is too large for a sparse tensor")
    offsets = _layout(shape, sparsity).offsets
    dense = np.zeros(shape, schema.dtype_of(type))
    dense.flat[offsets] = _first(len(offsets), _elements(raw, type))
    return dense


def _first(count: int, elements: np.ndarray) -> np.ndarray:
    if len(elements) < count:
        raise ModelError(f"it needs {count} elements, but {len(elements)} are stored")
    return elements[:count]


def _layout(shape: tuple[int, ...], sparsity: tflite.SparsityParameters) -> Sparsity:
    order = schema.vector(sparsity.TraversalOrderAsNumpy())
    if not sparsity.DimMetadataLength() == len(order) <= 2 * len(shape):
        raise ModelError(f"its sparse levels do not fit its shape {list(shape)}")
    levels = [_level(sparsity.DimMetadata(index)) for index in range(len(order))]
    return Sparsity(shape, order, schema.vector(sparsity.BlockMapAsNumpy()), levels)


def _level(level: tflite.DimensionMetadata) -> DenseLevel | CompressedLevel:
    if level.Format() == tflite.DimensionType.DENSE:
        return DenseLevel(level.DenseSize())
    segments = _index_vector(level.ArraySegmentsType(), level.ArraySegments())
    return CompressedLevel(
        segments, _index_vector(level.ArrayIndicesType(), level.ArrayIndices()), level.DenseSize()
    )


def _index_vector(kind: int, member: object) -> tuple[int, ...]:
    if kind not in _INDEX_VECTORS or member is None:
        raise ModelError("a sparse level lacks its segments or its indices")
    return schema.vector(schema.as_table(_INDEX_VECTORS[kind], member).ValuesAsNumpy())


def _elements(raw: np.ndarray, type: str) -> np.ndarray:
    dtype = schema.dtype_of(type)
    if type == "STRING":
        return _strings(raw)
    if dtype in (dtypes.string, dtypes.opaque):
        raise ModelError(f"a tensor of type {type} cannot be stored")
    if bits := schema.PACKED_BITS.get(type):
        # The first element is in the lowest bits. Shifting it to the top and back extends its sign.
        to_top = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return ((raw[:, None] << to_top).view(dtype) >> (8 - bits)).ravel()
    if dtype == dtypes.bool_:
        return raw != 0
    return np.require(np.frombuffer(raw, dtype, len(raw) // dtype.itemsize), requirements=["ALIGNED"])


def _strings(raw: np.ndarray) -> np.ndarray:
    """A count, then where each string starts and the last one ends, then the characters."""
    count = int.from_bytes(raw[:4].tobytes(), "little")
    if 4 * (count + 2) > len(raw):
        raise ModelError(f"its buffer is too short for {count} strings")
    ends = np.frombuffer(raw, "<u4", count + 1, 4).tolist()
    if ends != sorted(ends) or ends[-1] > len(raw):
        raise ModelError("its strings lie outside its buffer")
    return np.array([schema.text(raw[a:b].tobytes()) for a, b in itertools.pairwise(ends)], object)
