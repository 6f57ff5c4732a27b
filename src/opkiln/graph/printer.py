"""A graph as text, one node a line."""

from collections.abc import Iterator

import numpy as np

from opkiln.graph import dtypes
from opkiln.graph.leaves import Constant
from opkiln.graph.nodes import Graph, Node, Region, Value


def format_graph(graph: Graph) -> str:
    """
    graph(%0: float32[batch, 3]):
      %1: float32[batch, 3] = max(%0, 0.0)  # Relu 'relu1'
      return %1
    """
    return "\n".join(_Printer().graph(graph, "graph"))


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def graph(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({', '.join(map(self.definition, graph.inputs))}):"
        yield from (f"  guard {guard}" for guard in graph.guards)
        for node in graph.nodes:
            if not _is_literal(node):
                yield from (f"  {line}" for line in self.node(node))
        yield f"  return {', '.join(map(self.name, graph.outputs))}"

    def node(self, node: Node) -> Iterator[str]:
        arguments = [*map(self.name, node.inputs), *_attributes(node)]
        results = ", ".join(map(self.definition, node.outputs))
        sources = f"  # {', '.join(node.sources)}" if node.sources else ""
        yield f"{results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)}){sources}"
        if isinstance(node.op, Region):
            for body in node.op.bodies:
                yield from (f"  {line}" for line in self.graph(body, "body"))

    def name(self, value: Value) -> str:
        if value.node and _is_literal(value.node):
            return str(value.node.op.reference().tolist())
        return f"%{self.numbers.setdefault(value, len(self.numbers))}"

    def definition(self, value: Value) -> str:
        return f"{self.name(value)}: {value.type}"


def _is_literal(node: Node) -> bool:
    return isinstance(node.op, Constant) and node.op.array.size <= 1


def _attributes(node: Node) -> Iterator[str]:
    for name, value in node.op.printed_attributes().items():
        if isinstance(value, np.dtype):
            yield f"{name}={dtypes.name(value)}"
        elif not (isinstance(value, np.ndarray) or callable(value) or value == node.op.name):
            yield f"{name}={value}"
