"""Lowering a subgraph, one operator after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.mobile.tensors import RELU, RELU1, RELU6, UNBOUNDED, Bounds, Encoding, Tensor, plain
from opkiln.frontends.tflite.registry import OPERATORS
from opkiln.frontends.tflite.syntax import OMITTED, BlockQuantization, ModelFile, TensorInfo, TfliteOperation
from opkiln.graph import Value, current, dtypes

Variables = dict[str, Value]
"""The state at this point of a call: variable tensors by `variable_key`, and resources by their names."""

_CLAMPS = {0: UNBOUNDED, 1: RELU, 2: RELU1, 3: RELU6}


def variable_key(subgraph: int, tensor: int) -> str:
    return f"variable:{subgraph}:{tensor}"


class TfliteScope:
    """One call of a subgraph. It changes `variables` in place."""

    def __init__(self, file: ModelFile, number: int, variables: Variables) -> None:
        self.file, self.number, self.variables = file, number, variables
        self.graph = file.subgraphs[number]
        self._values: dict[int, Value] = {}

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"subgraph {self.number} has {len(self.graph.inputs)} inputs, not {len(inputs)}")
        for index, value in zip(self.graph.inputs, inputs, strict=True):
            self.assign(index, value)
        for position, operation in enumerate(self.graph.operations):
            name = self.graph.names[operation.outputs[0]] if operation.outputs else f"#{position}"
            with current().lowering(f"{operation.name} {name!r}"):
                self._lower(operation)
        return [self.read(index).stored for index in self.graph.outputs]

    def read(self, index: int) -> Tensor:
        info = self.graph.tensors[index]
        if index in self._values:
            return Tensor(self._values[index], info.encoding)
        if info.is_variable:
            return Tensor(self.variables[variable_key(self.number, index)], info.encoding)
        if info.blocks:
            return plain(self._from_blocks(info, info.blocks))
        if info.data is None and 0 not in info.shape:
            raise ModelError(f"nothing produces the tensor {self.graph.names[index]!r}")
        data = np.empty(info.shape, info.dtype) if info.data is None else info.data
        return Tensor(ops.constant(data), info.encoding)

    def assign(self, index: int, value: Value) -> None:
        info = self.graph.tensors[index]
        if value.dtype != info.dtype:
            name = self.graph.names[index]
            raise ModelError(f"tensor {name!r} is declared {info.type}, but is {dtypes.name(value.dtype)}")
        if info.is_variable:
            self.variables[variable_key(self.number, index)] = value
        else:
            self._values[index] = value

    def _lower(self, operation: TfliteOperation) -> None:
        if operation.name not in OPERATORS:
            raise UnsupportedError("the operator is not supported")
        if operation.unread_option:
            raise UnsupportedError(f"{operation.unread_option} is not supported")
        inputs = [None if index == OMITTED else self.read(index) for index in operation.inputs]
        results = OPERATORS[operation.name](inputs, operation.options, OperationContext(self, operation))
        if len(results) != len(operation.outputs):
            raise ModelError(f"expected {len(results)} outputs, not {len(operation.outputs)}")
        for index, result in zip(operation.outputs, results, strict=True):
            self.assign(index, result)

    def _from_blocks(self, info: TensorInfo, blocks: BlockQuantization) -> Value:
        def per_block(index: int) -> Value:
            return ops.cast(
                ops.reshape(ops.constant(self.graph.tensors[index].data), (-1, 1)), dtypes.float32
            )

        steps = ops.cast(ops.reshape(ops.constant(info.data), (-1, blocks.size)), dtypes.float32)
        if blocks.zero_points != OMITTED:
            steps -= per_block(blocks.zero_points)
        return ops.reshape(steps * per_block(blocks.scales), info.shape)


@dataclass(frozen=True)
class OperationContext:
    """What an operator may know beyond its inputs and options."""

    scope: TfliteScope
    operation: TfliteOperation

    @property
    def results(self) -> list[Encoding]:
        return [self.scope.graph.tensors[index].encoding for index in self.operation.outputs]

    @property
    def result(self) -> Encoding:
        if not self.operation.outputs:
            raise ModelError("the operator has no output")
        return self.results[0]

    @property
    def intermediates(self) -> list[Encoding]:
        return [self.scope.graph.tensors[index].encoding for index in self.operation.intermediates]

    @property
    def custom_options(self) -> bytes:
        return self.operation.custom_options

    @property
    def bounds(self) -> Bounds:
        """The fused activation, which must be a clamp."""
        return clamp_of(self.operation.options.get("fused_activation_function", 0))

    @property
    def variables(self) -> Variables:
        """Whatever a CALL_ONCE subgraph puts here becomes part of the model's first state."""
        return self.scope.variables

    def is_in_blocks(self, position: int) -> bool:
        """Whether this input is stored with a scale for each block. It arrives as plain floats."""
        return self.scope.graph.tensors[self.operation.inputs[position]].blocks is not None

    def update(self, position: int, value: Tensor | Value) -> None:
        index = self.operation.inputs[position]
        if index == OMITTED or not self.scope.graph.tensors[index].is_variable:
            raise ModelError(f"input {position} must be a variable tensor")
        self.scope.assign(index, value.stored if isinstance(value, Tensor) else value)


def clamp_of(activation: int) -> Bounds:
    if activation not in _CLAMPS:
        raise UnsupportedError(f"fused activation {activation} is not supported here")
    return _CLAMPS[activation]
