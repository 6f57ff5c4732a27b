"""A copy of a model that computes in float64, where differences are exact enough to check gradients."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from opkiln.frontends.model import NodeArg
from opkiln.frontends.onnx.model import OnnxModel
from opkiln.frontends.onnx.syntax import OnnxNode
from opkiln.graph import dtypes


def widened(thing: Any) -> Any:
    """An array of floats as float64, and anything else as it is."""
    is_float = isinstance(thing, np.ndarray | np.generic) and dtypes.is_float(thing.dtype)
    return np.asarray(thing, np.float64) if is_float else thing


def in_float64(model: OnnxModel) -> OnnxModel:
    model = copy.deepcopy(model)
    nodes = [
        *model.graph.walk(),
        *(node for function in model.scope.functions.values() for node in function.body.walk()),
    ]
    for graph in (model.graph, *(graph for node in nodes for graph in node.subgraphs)):
        graph.initializers = {name: widened(x) for name, x in graph.initializers.items()}
    for node in nodes:
        _widen_attributes(node)
    model.inputs[:] = map(_widened_input, model.inputs)
    model.optional_inputs[:] = map(_widened_input, model.optional_inputs)
    return model


def _widen_attributes(node: OnnxNode) -> None:
    attributes = {name: widened(value) for name, value in node.attributes.items()}
    if node.op_type == "Constant":
        for name in attributes.keys() & {"value_float", "value_floats"}:
            attributes["value"] = np.array(attributes.pop(name), np.float64)
    if node.op_type == "ConstantOfShape":
        attributes.setdefault("value", np.zeros(1))
    for name in attributes.keys() & {"to", "dtype", "stash_type"}:
        if attributes[name] in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16):
            attributes[name] = TensorProto.DOUBLE
    node.attributes = attributes


def _widened_input(arg: NodeArg) -> NodeArg:
    is_float = arg.dtype is not None and dtypes.is_float(arg.dtype)
    return replace(arg, dtype=dtypes.float64) if is_float else arg
