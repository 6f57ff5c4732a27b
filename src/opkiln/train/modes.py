"""Dropout and BatchNormalization, which work one way in training and another in use."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opkiln.frontends.onnx.model import OnnxModel
from opkiln.frontends.onnx.syntax import OnnxGraph, OnnxNode


def in_mode(model: OnnxModel, training: bool | None) -> tuple[OnnxModel, dict[str, str]]:
    """The model with those nodes switched, or as it is for None.

    Also, for each running statistic that it then updates, the name of the tensor with the new value.
    """
    graph = model.graph
    statistics: dict[str, str] = {}
    initializers, nodes = dict(graph.initializers), []
    for node in graph.nodes:
        opset = model.scope.opsets.get(node.domain, 1)
        if node.qualified_type == "BatchNormalization":
            exported_training = bool(node.attributes.get("training_mode") or any(node.outputs[1:]))
            trains = exported_training if training is None else training
            node = _batch_normalization(node, trains, opset)
            running = zip(node.inputs[3:], node.outputs[1:], strict=False)
            statistics.update((old, new) for old, new in running if old in initializers)
        elif node.qualified_type == "Dropout" and training is not None:
            node = _dropout(node, training, opset, initializers)
        nodes.append(node)
    switched = copy.copy(model)
    switched.graph = OnnxGraph(graph.inputs, graph.outputs, initializers, nodes)
    return switched, statistics


def _batch_normalization(node: OnnxNode, trains: bool, opset: int) -> OnnxNode:
    """In training it also gives the new running mean and variance, so those outputs need names."""
    y = node.outputs[0]
    outputs = [y]
    if trains:
        mean = _name_at(node.outputs, 1) or f"{y}/mean"
        variance = _name_at(node.outputs, 2) or f"{y}/variance"
        outputs += [mean, variance, *node.outputs[3:]]
    attributes = dict(node.attributes)
    if opset >= 14:
        attributes["training_mode"] = int(trains)
    return replace(node, outputs=outputs, attributes=attributes)


def _dropout(node: OnnxNode, trains: bool, opset: int, initializers: dict[str, np.ndarray]) -> OnnxNode:
    if opset < 12:
        return replace(node, attributes=node.attributes | {"training": int(trains)})
    flag = f"{node.outputs[0]}/training"
    initializers[flag] = np.array(trains)
    data, ratio = _name_at(node.inputs, 0), _name_at(node.inputs, 1)
    return replace(node, inputs=[data, ratio, flag])


def _name_at(names: Sequence[str], position: int) -> str:
    """ONNX writes an absent input or output as "", or leaves it off the end."""
    return names[position] if position < len(names) else ""
