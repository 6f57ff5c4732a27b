"""Operators that make tensors from attributes and sizes."""

from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import DType, Value, current, dims, dtypes
from opkiln.ops.checks import misfit, normalize_axis, require_same_type, require_shape

_CONSTANT_FORMS: dict[str, DType | None] = {
    "value": None,
    "value_float": dtypes.float32,
    "value_floats": dtypes.float32,
    "value_int": dtypes.int64,
    "value_ints": dtypes.int64,
    "value_string": dtypes.string,
    "value_strings": dtypes.string,
}


def zero(dtype: DType) -> Value:
    """What fills the places for which an operator has no element: 0, False or the empty string."""
    return ops.constant("" if dtype == dtypes.string else np.zeros((), dtype), dtype)


@operator("Constant")
def constant(**attributes: Any) -> Value:
    if len(attributes) != 1:
        raise ModelError(f"expected exactly one value attribute, not {len(attributes)}")
    ((form, data),) = attributes.items()
    if form not in _CONSTANT_FORMS:
        raise UnsupportedError(f"attribute {form!r} is not supported")
    return ops.constant(data, _CONSTANT_FORMS[form])


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    if value is not None and value.size != 1:
        raise ModelError(f"value must have one element, not {value.size}")
    fill = np.float32(0) if value is None else value.reshape(())
    return ops.broadcast_to(ops.constant(fill), ops.dims_of(shape))


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require_same_type(start, limit, delta)
    scalars = [ops.reshape(x, ()) for x in (start, limit, delta)]
    if dtypes.is_integer(start.dtype):
        return ops.cast(_integer_range(*scalars), start.dtype)
    wide = element_type(stash_type) if start.dtype.itemsize < 4 else start.dtype
    return ops.cast(_float_range(*(ops.cast(x, wide) for x in scalars)), start.dtype)


def _integer_range(start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = map(ops.dim_of, (start, limit, delta))
    guards = current().guards
    if guards.equal(step, 0):
        raise misfit("delta cannot be 0", step)
    direction = 1 if guards.less(0, step) else -1
    places = ops.iota(dims.maximum(dims.ceildiv(direction * (last - first), direction * step), 0))
    places = places if step == 1 else places * step
    return places if first == 0 else places + first


def _float_range(start: Value, limit: Value, delta: Value) -> Value:
    steps = ops.ceil(ops.widen((limit - start) / delta))
    count = ops.require(
        ops.cast(ops.relu(steps), dtypes.int64),
        (steps < dims.MAX_EXTENT) & ~ops.equal(delta, 0),
        "the range has no end: delta is 0, or a bound is not finite",
    )
    return start + ops.cast(ops.iota(ops.dim_of(count, signed=False)), start.dtype) * delta


def _diagonals(x: Value) -> Value:
    """For each place in the last two axes, how far it is above the main diagonal."""
    if x.rank < 2:
        raise ModelError(f"expected a matrix, not a tensor of rank {x.rank}")
    return ops.iota(x.shape[-1]) - ops.unsqueeze(ops.iota(x.shape[-2]), 1)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require_shape(x, x.shape[-2:], "the input")
    return ops.cast(ops.equal(_diagonals(x), k), x.dtype if dtype is None else element_type(dtype))


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    edge = 0 if k is None else ops.reshape(ops.cast(k, dtypes.int64), ())
    return ops.where(_diagonals(x) >= edge if upper else _diagonals(x) <= edge, x, zero(x.dtype))


@operator("OneHot")
def one_hot_9(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Before opset 11, a negative index selects nothing."""
    axis = normalize_axis(axis, indices.rank + 1)
    classes = ops.along(ops.iota(ops.dim_of(ops.cast(depth, dtypes.int64))), axis, indices.rank + 1)
    require_shape(values, (2,), "the pair of off and on values")
    is_on = ops.equal(ops.unsqueeze(ops.cast(indices, dtypes.int64), axis), classes)
    return ops.where(is_on, ops.take(values, 1), ops.take(values, 0))


@operator("OneHot", since=11)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    places, length = ops.cast(indices, dtypes.int64), ops.reshape(ops.cast(depth, dtypes.int64), ())
    if dtypes.finite_range(indices.dtype)[0] < 0:
        places = ops.where(places < 0, places + length, places)
    return one_hot_9(places, depth, values, axis=axis)
