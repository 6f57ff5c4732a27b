"""A finished NNAPI model, as sessions run it."""

from collections import Counter
from collections.abc import Collection, Sequence

from opkiln.errors import InputError
from opkiln.frontends.model import Model, ModelSummary, NodeArg
from opkiln.frontends.nnapi import operations  # noqa: F401 - importing the package fills the registry
from opkiln.frontends.nnapi.lowering import lower_operands
from opkiln.frontends.nnapi.registry import OPERATIONS
from opkiln.frontends.nnapi.syntax import NnapiOperand, NnapiSubgraph
from opkiln.graph import Value, dtypes


class NnapiModel(Model):
    def __init__(self, main: NnapiSubgraph, loop_timeout: float) -> None:
        self.main = main
        self.inputs = [_argument(operand, accepts_none=True) for operand in main.inputs]
        self.outputs = [_argument(operand) for operand in main.outputs]
        self.optional_inputs = []
        written = [operand for operation in main.operations for operand in operation.outputs]
        self._fetchable = {operand.name: operand for operand in (*main.inputs, *written)}
        self._counts = Counter(operation.type for graph in main.walk() for operation in graph.operations)
        if "WHILE" in self._counts:
            self.loop_timeout = loop_timeout

    def lower(self, feeds: dict[str, Value], fetch: Sequence[str]) -> list[Value]:
        values = lower_operands(self.main, [feeds[arg.name] for arg in self.inputs])
        for name in fetch:
            if self._fetchable[name] not in values:
                raise InputError(f"input {name!r} is fed None, so it cannot be fetched")
        return [values[self._fetchable[name]] for name in fetch]

    def tensor_names(self) -> Collection[str]:
        return self._fetchable.keys()

    def summary(self) -> ModelSummary:
        operands = [operand for graph in self.main.walk() for operand in graph.operands]
        weights = [each.constant for each in operands if each.constant is not None and each.constant.ndim]
        return ModelSummary(
            format="NNAPI",
            producer="",
            opsets={},
            inputs=self.inputs,
            outputs=self.outputs,
            operators=self._counts,
            unsupported=sorted(self._counts.keys() - OPERATIONS.keys()),
            parameters=sum(array.size for array in weights),
            weight_bytes=sum(array.nbytes for array in weights),
        )


def _argument(operand: NnapiOperand, accepts_none: bool = False) -> NodeArg:
    element = "float" if operand.dtype == dtypes.float32 else operand.dtype.name
    return NodeArg(operand.name, f"tensor({element})", operand.dtype, operand.shape, accepts_none)
