"""What a family writes its cases with: `Form`, `stored`, `sample` and `label`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from opkiln.conformance.cases import Case, DataSet, Tolerance

OPSET = 21
TOLERANCE = Tolerance(1e-5, 1e-4, least_relative={"float16": 2**-9, "bfloat16": 2**-6})
EXACT = Tolerance(0, 0)


@dataclass(frozen=True)
class Initializer:
    array: np.ndarray


def stored(values: ArrayLike, dtype: DTypeLike | None = None) -> Initializer:
    """An input that the model holds as an initializer, instead of being fed."""
    return Initializer(np.asarray(values, dtype))


@dataclass(frozen=True)
class Form:
    """One use of one operator. A value is an array, or a list of arrays for a sequence."""

    operator: str
    name: str
    inputs: Sequence[Any]
    """Values, `stored` arrays, and None for an omitted input."""
    expected: Any
    """A value, or a tuple of them for several outputs. With `must_fail` only types and ranks count."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """An array becomes a tensor. An attribute that is None is left out."""
    opset: int = OPSET
    must_fail: bool = False
    tolerance: Tolerance = TOLERANCE

    def case(self) -> Case:
        outputs = self.expected if isinstance(self.expected, tuple) else (self.expected,)
        expected = {f"y{index}": _plain(value) for index, value in enumerate(outputs)}
        names = ["" if value is None else f"x{index}" for index, value in enumerate(self.inputs)]
        given = {name: value for name, value in zip(names, self.inputs, strict=True) if name}
        feeds = {name: _plain(value) for name, value in given.items() if not isinstance(value, Initializer)}
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in self.attributes.items()
        }
        graph = helper.make_graph(
            [helper.make_node(self.operator, names, list(expected), **attributes)],
            self.name,
            [_declare(name, value, sized=True) for name, value in feeds.items()],
            [_declare(name, value, sized=not self.must_fail) for name, value in expected.items()],
            [numpy_helper.from_array(given[name].array, name) for name in given if name not in feeds],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        # Runtimes refuse an IR version newer than they know. Before 4, initializers had to be inputs too.
        ir_version = max(4, helper.find_min_ir_version_for(opsets))
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version).SerializeToString()
        name = f"{self.operator}.{self.name}"
        return Case(name, model, [DataSet(feeds, expected)], self.tolerance, self.must_fail)


def sample(
    shape: Sequence[int], dtype: DTypeLike = np.float32, low: float = -4, high: float = 4, seed: int = 0
) -> np.ndarray:
    """Random values from `low` to `high`, the same on every run. Unsigned types start at 0 or above."""
    generator = np.random.RandomState([seed, *shape])  # unlike Generator, its stream is frozen
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(generator.random_sample(tuple(shape)) < 0.5)
    if kind in "iu":
        least = max(low, 0) if kind == "u" else low
        return np.asarray(generator.randint(int(least), int(high) + 1, tuple(shape), np.int64)).astype(dtype)
    return np.asarray(generator.uniform(low, high, tuple(shape))).astype(dtype)


def label(*parts: Any) -> str:
    """A name that is safe in a filter: `label("axes", [0, -1], np.int8)` is `axes_0_m1_int8`."""
    return "_".join(_word(part) for part in parts)


def _word(part: Any) -> str:
    if isinstance(part, list | tuple):
        return label(*part) if part else "empty"
    if isinstance(part, type | np.dtype):
        return np.dtype(part).name
    return "default" if part is None else str(part).replace("-", "m").replace(".", "p")


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(member) for member in value]
    array = np.array(value, order="C")
    return array.astype(object) if array.dtype.kind == "U" else array


def _declare(name: str, value: Any, sized: bool) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    shape = value.shape if sized else [None] * value.ndim
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
