"""Operators that exporters write in the default domain, though the standard does not have them."""

from collections.abc import Iterator

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored


def forms() -> Iterator[Form]:
    x, bias = sample([2, 3, 4, 5]), sample([3])
    y = x * 0.5 + bias[:, None, None]
    yield Form("ImageScaler", "with_bias", [x], y, {"scale": 0.5, "bias": bias.tolist()}, opset=9)
    yield from _experimental_forms(x)
    for axis in (-1, 2):
        scale = sample(x.shape[axis:], seed=1)
        y = x / np.sqrt(np.mean(x * x, tuple(range(axis % 4, 4)), keepdims=True) + 0.25) * scale
        attributes = {"axis": axis, "epsilon": 0.25}
        yield Form("SimplifiedLayerNormalization", label("axis", axis), [x, stored(scale)], y, attributes)


def _experimental_forms(x: np.ndarray) -> Iterator[Form]:
    factors = {"alpha": 1.5, "beta": 0.25}
    yield Form("Affine", "factors", [x], 1.5 * x + 0.25, factors, opset=8)
    yield Form("ScaledTanh", "factors", [x], 1.5 * np.tanh(0.25 * x), factors, opset=8)
    yield Form("ParametricSoftplus", "factors", [x], 1.5 * np.log1p(np.exp(0.25 * x)), factors, opset=8)
    yield Form("Scale", "half", [x], 0.5 * x, {"scale": 0.5}, opset=8)
    yield Form("Crop", "border", [x], x[:, :, :-1, 1:-2], {"border": [1, 0, 2, 1]}, opset=8)
    yield Form("Crop", "scale", [x], x[:, :, 1:3, 2:], {"border": [2, 1, 0, 0], "scale": [2, 3]}, opset=8)
    yield Form("DynamicSlice", "axes", [x, *np.array([[1], [-1], [3]])], x[..., 1:-1], opset=8)
    filled = np.full((2, 1, 3), 2, np.float32)
    attributes = {"input_as_shape": 1, "extra_shape": [3], "value": 2.0}
    yield Form("ConstantFill", "input_as_shape", [np.array([2, 1])], filled, attributes, opset=8)
