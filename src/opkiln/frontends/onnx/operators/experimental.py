"""The experimental operators of early ONNX. The standard dropped them in opset 10, but zoos kept them."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.activations import in_wide_type, softplus
from opkiln.frontends.onnx.operators.ranks import require_rank
from opkiln.frontends.onnx.operators.slicing import slice_
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import Dim, Value


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return in_wide_type(lambda x: alpha * x + beta, x)


@operator("Scale")
def scale(x: Value, *, scale: float = 1.0) -> Value:
    return in_wide_type(lambda x: scale * x, x)


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return in_wide_type(lambda x: alpha * ops.tanh(beta * x), x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return in_wide_type(lambda x: alpha * softplus(beta * x), x)


@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_(x, starts, ends, axes)


@operator("Crop")
def crop(x: Value, *, border: list[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the result's height and width. It takes the place of the right and bottom borders."""
    require_rank(x, 4, "the input")
    if len(border) != 4:
        raise ModelError(f"border must hold left, top, right and bottom, not {border}")
    if len(scale) not in (0, 2):
        raise ModelError(f"scale must hold a height and a width, not {scale}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@operator("ConstantFill")
def constant_fill(
    x: Value | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    value: float = 0.0,
) -> Value:
    """The shape is the attribute's, the input's, or with `input_as_shape` what the input holds."""
    leading: Sequence[Dim] = shape
    if x is not None:
        leading = ops.dims_of(x) if input_as_shape else x.shape
    return ops.broadcast_to(ops.cast(ops.constant(value), element_type(dtype)), [*leading, *extra_shape])
