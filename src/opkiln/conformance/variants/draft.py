"""An ONNX case taken apart, so that a variant can change its tensors and put nodes around it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from opkiln.conformance.cases import Case, DataSet, Tolerance

LARGEST_MODEL = 1 << 20
"""Bytes. Every variant holds a copy."""
FIRST_IR_WITH_PLAIN_CONSTANTS = 4

Tensors = dict[str, np.ndarray]


@dataclass
class Draft:
    source: onnx.ModelProto
    opset: int
    nodes: list[onnx.NodeProto]
    feeds: Tensors
    constants: Tensors
    expected: Tensors
    tolerance: Tolerance
    dynamic: bool = False

    @classmethod
    def of(cls, case: Case) -> Self | None:
        """The case's first call, if it is a small ONNX model that takes and gives only tensors."""
        if case.must_fail or not case.data_sets:
            return None
        model = _small_model(case.model)
        if model is None or model.graph.sparse_initializer:
            return None
        feeds, expected = _tensors(case.data_sets[0].feeds), _tensors(case.data_sets[0].expected)
        if feeds is None or not expected:
            return None
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        stored = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name not in feeds}
        if any(tensor.external_data for tensor in stored.values()):
            return None
        constants = {name: numpy_helper.to_array(tensor) for name, tensor in stored.items()}
        return cls(model, opset, list(model.graph.node), feeds, constants, expected, case.tolerance)

    def copy(self) -> Self:
        return replace(
            self,
            nodes=list(self.nodes),
            feeds=dict(self.feeds),
            constants=dict(self.constants),
            expected=dict(self.expected),
        )

    @property
    def inputs(self) -> Tensors:
        return self.feeds | self.constants

    def accepts(self, operator: str, dtype: np.dtype) -> bool:
        """Whether the model's opset has the operator, with a first input of this type."""
        if not onnx.defs.has(operator, self.opset):
            return False
        return type_name(dtype) in onnx.defs.get_schema(operator, self.opset).inputs[0].types

    def set_input(self, name: str, value: np.ndarray) -> None:
        home = self.feeds if name in self.feeds else self.constants
        home[name] = np.asarray(value)

    def constant(self, name: str, value: Any) -> str:
        self.constants[name] = np.asarray(value)
        return name

    def precede(self, name: str, value: np.ndarray, operator: str, *others: str, **attributes: Any) -> None:
        """Puts a node in front of the input `name`. The node takes `value`, and computes the old input."""
        home = self.feeds if name in self.feeds else self.constants
        del home[name]
        home[f"{name}_outer"] = np.asarray(value)
        self.nodes.insert(0, helper.make_node(operator, [f"{name}_outer", *others], [name], **attributes))

    def follow(self, name: str, value: np.ndarray, operator: str, *others: str, **attributes: Any) -> None:
        """Puts a node after the output `name`. The node's result, `value`, replaces that output."""
        del self.expected[name]
        self.expected[f"{name}_result"] = np.asarray(value)
        self.nodes.append(helper.make_node(operator, [name, *others], [f"{name}_result"], **attributes))

    def to_case(self, name: str) -> Case:
        graph = helper.make_graph(
            self.nodes,
            "variant",
            [_declare(key, value, self.dynamic) for key, value in self.feeds.items()],
            [_declare(key, value, self.dynamic) for key, value in self.expected.items()],
            [numpy_helper.from_array(value, key) for key, value in self.constants.items()],
        )
        model = onnx.ModelProto(
            ir_version=max(self.source.ir_version, FIRST_IR_WITH_PLAIN_CONSTANTS),
            opset_import=self.source.opset_import,
            functions=self.source.functions,
            graph=graph,
        )
        return Case(name, model.SerializeToString(), [DataSet(self.feeds, self.expected)], self.tolerance)


def type_name(dtype: np.dtype) -> str:
    """As operator schemas spell it."""
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _small_model(model: Any) -> onnx.ModelProto | None:
    if isinstance(model, Path) and model.stat().st_size <= LARGEST_MODEL:
        model = model.read_bytes()
    if not isinstance(model, bytes) or len(model) > LARGEST_MODEL:
        return None
    try:
        return onnx.load_model_from_string(model)
    except DecodeError:  # the case itself reports this when it runs
        return None


def _tensors(values: dict[str, Any]) -> Tensors | None:
    if all(isinstance(value, np.ndarray | np.generic) for value in values.values()):
        return {name: np.asarray(value) for name, value in values.items()}
    return None


def _declare(name: str, value: np.ndarray, dynamic: bool) -> onnx.ValueInfoProto:
    shape = [f"{name}_{axis}" for axis in range(value.ndim)] if dynamic else value.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
