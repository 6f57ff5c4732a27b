"""Preparing numeric features."""

import math
from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ml.common import ml_operator
from opkiln.frontends.onnx.operators.ranks import require_rank_at_least
from opkiln.graph import Value, dtypes


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.take(ops.unsqueeze(x, 0) if x.rank == 1 else x, ops.flatten(indices), -1)


@ml_operator("Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    if not (dtypes.is_float(x.dtype) or math.isfinite(threshold)):
        raise ModelError(f"the threshold for integers must be finite, not {threshold}")
    return ops.cast(x > (threshold if dtypes.is_float(x.dtype) else math.floor(threshold)), x.dtype)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    if len(inputs) != len(inputdimensions):
        raise ModelError(f"{len(inputdimensions)} inputdimensions for {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        require_rank_at_least(x, 1, "an input")
        rows = ops.cast(ops.unsqueeze(x, 0) if x.rank == 1 else ops.flatten(x, 1), dtypes.float32)
        parts.append(ops.pad(rows, (0, 0), (0, width - rows.shape[1])))
    return ops.concat(parts, 1)


@ml_operator("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    is_float = dtypes.is_float(x.dtype)
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    replaced = replaced_value_float if is_float else replaced_value_int64
    if not imputed:
        raise ModelError(f"there are no imputed values for {dtypes.name(x.dtype)} input")
    missing = ops.is_nan(x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(missing, ops.constant(imputed, x.dtype), x)


@ml_operator("Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = ops.cast(x, dtypes.float32)
    match norm:
        case "MAX":
            size = ops.reduce("max", x, [-1], keepdims=True)
        case "L1":
            size = ops.reduce("add", ops.abs(x), [-1], keepdims=True)
        case "L2":
            size = ops.sqrt(ops.reduce("add", x * x, [-1], keepdims=True))
        case _:
            raise ModelError(f"unknown norm {norm!r}")
    return x / ops.where(ops.equal(size, 0), 1, size)


@ml_operator("Scaler")
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = x if x.dtype == dtypes.float64 else ops.cast(x, dtypes.float32)
    return ops.cast((x - ops.constant(offset, x.dtype)) * ops.constant(scale, x.dtype), dtypes.float32)
