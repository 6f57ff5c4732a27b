"""Optionals. One that holds something is that tensor or sequence itself, and an empty one is None."""

from opkiln import ops
from opkiln.frontends.onnx.operators.sequences import opaque
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import TensorType, Value, dtypes
from opkiln.host import sequences


@operator("Optional")
def optional(element: Value | None = None, *, type: object = None) -> Value:
    return element or opaque(sequences.empty_optional, label="none")


@operator("OptionalHasElement")
def optional_has_element(x: Value | None = None) -> Value:
    if x is None or x.dtype != dtypes.opaque:
        return ops.constant(x is not None)
    types = [TensorType(dtypes.bool_, ())]
    return ops.host(sequences.has_element, x, types=types)[0]


@operator("OptionalGetElement")
def optional_get_element(x: Value) -> Value:
    return ops.host(sequences.get_element, x)[0] if x.dtype == dtypes.opaque else x
