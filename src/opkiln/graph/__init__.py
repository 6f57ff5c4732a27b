"""The graph language that front ends lower to and back ends compile. It imports no other part."""

from opkiln.errors import GuardFailed
from opkiln.graph.builder import Builder, current
from opkiln.graph.dims import Dim, Expr, Shape
from opkiln.graph.dtypes import DType
from opkiln.graph.guards import Guard
from opkiln.graph.leaves import Constant, Dims, Extent
from opkiln.graph.nodes import Graph, Node, Op, Region, TensorType, Value
from opkiln.graph.printer import format_graph

__all__ = [
    "Builder", "Constant", "DType", "Dim", "Dims", "Expr", "Extent", "Graph", "Guard", "GuardFailed",
    "Node", "Op", "Region", "Shape", "TensorType", "Value", "current", "format_graph",
]  # fmt: skip
