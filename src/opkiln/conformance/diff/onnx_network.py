"""Cutting an ONNX model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opkiln.conformance.diff.network import Network, NetworkNode, Submodel, Values
from opkiln.conformance.files import reading


class OnnxNetwork(Network):
    def __init__(self, path: Path) -> None:
        with reading(path):
            self._model = onnx.load(path)
            self._bytes = self._model.SerializeToString()
            inferred = onnx.shape_inference.infer_shapes(self._bytes).graph
        graph = self._model.graph
        self._inferred = {value.name: value for value in inferred.value_info}
        self._declared = {value.name: value for value in (*graph.output, *graph.input)}
        self.outputs = [value.name for value in graph.output]
        self.nodes = [
            NetworkNode(
                number, node.op_type, node.name, tuple(_reads(node)), tuple(filter(None, node.output))
            )
            for number, node in enumerate(graph.node)
        ]

    def whole(self, feeds: Values) -> Submodel:
        return Submodel(self._bytes, dict(feeds), {name: name for name in self.outputs})

    def _write(
        self, nodes: Sequence[NetworkNode], inputs: list[str], outputs: list[str], values: Values
    ) -> Submodel:
        source = self._model
        read = {name for node in nodes for name in node.inputs}
        weights = [tensor for tensor in source.graph.initializer if tensor.name in read]
        listed = dict.fromkeys([*inputs, *(w.name for w in weights if w.name in self._declared)])
        graph = helper.make_graph(
            [source.graph.node[node.number] for node in nodes],
            source.graph.name or "cut",
            [self._declaration(name, values.get(name)) for name in listed],
            [self._declaration(name, values.get(name)) for name in outputs],
            weights,
            sparse_initializer=[s for s in source.graph.sparse_initializer if s.values.name in read],
        )
        model = helper.make_model(
            graph, ir_version=source.ir_version, opset_imports=source.opset_import, functions=source.functions
        )
        feeds = {name: values[name] for name in inputs}
        return Submodel(model.SerializeToString(), feeds, {name: name for name in outputs})

    def _declaration(self, name: str, value: Any) -> onnx.ValueInfoProto:
        if name in self._declared:
            return self._declared[name]
        if isinstance(value, np.ndarray):
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
            )
        return self._inferred.get(name, onnx.ValueInfoProto(name=name))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the names that its bodies mention, which may come from outside them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            yield from (value.name for value in body.output)
            for inner in body.node:
                yield from _reads(inner)
