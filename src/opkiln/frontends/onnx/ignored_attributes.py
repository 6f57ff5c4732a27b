"""Attributes that change no result, and are taken off a node when its model is opened.

An attribute that nobody defines is an error, since it may be a misspelling. But ONNX Runtime lets some
pass, so models with those are in use. They get a warning.
"""

from opkiln.frontends.onnx import registry, schemas
from opkiln.frontends.onnx.limits import NEWEST_OPSETS
from opkiln.frontends.onnx.syntax import OnnxNode

_UNCHECKED_OPERATORS = {
    "Affine",
    "Constant",
    "ConstantFill",
    "Crop",
    "DynamicSlice",
    "ImageScaler",
    "LayerNormalization",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
    "SimplifiedLayerNormalization",
}
"""ONNX Runtime accepts any attribute on these."""

_PRIVATE_PREFIX = "__"
"""It also accepts, on any operator, a name that starts with this."""


def drop(node: OnnxNode, opset: int) -> list[str]:
    """Returns the names of the dropped attributes that deserve a warning."""
    if "consumed_inputs" in node.attributes and opset < 6 and not node.domain:
        del node.attributes["consumed_inputs"]  # an early hint that an input's memory may be reused
    if node.qualified_type in _UNCHECKED_OPERATORS:
        defined = _defined_names(node, opset)
        undefined = [name for name in node.attributes if name not in defined]
    else:
        undefined = [name for name in node.attributes if name.startswith(_PRIVATE_PREFIX)]
    for name in undefined:
        del node.attributes[name]
    return undefined


def _defined_names(node: OnnxNode, opset: int) -> set[str]:
    names: set[str] = set()
    if operator := registry.find("", node.op_type, opset):
        names.update(operator.attribute_types)
    if schema := schemas.find("", node.op_type, NEWEST_OPSETS[""]):
        names.update(schemas.attribute_types(schema))
    return names
