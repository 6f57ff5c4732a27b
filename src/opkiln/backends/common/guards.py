"""Checking a call against what a graph assumes: its inputs' shapes, and its guards."""

from collections.abc import Sequence
from typing import Any

from opkiln.graph import Graph, Guard, GuardFailed, Node, dims
from opkiln.graph.dims import Atom


def bind_inputs(graph: Graph, arguments: Sequence[Any]) -> dict[Atom, int]:
    """The values that the arguments' shapes give the graph's symbols."""
    bound: dict[Atom, int] = {}
    for shape, argument in zip(graph.signature, arguments, strict=True):
        for dim, length in zip(shape, getattr(argument, "shape", ()), strict=True):
            symbol = dims.as_symbol(dim)
            if length != (bound.setdefault(symbol, length) if symbol else dim):
                raise GuardFailed
    return bound


def place_guards(graph: Graph) -> dict[Node | None, list[Guard]]:
    """Each guard under the node that binds its last symbol; under None if the inputs bind them all."""
    binders = {symbol: index for index, node in enumerate(graph.nodes) for symbol in node.op.binds}
    placed: dict[Node | None, list[Guard]] = {}
    for guard in graph.guards:
        late = [binders[symbol] for symbol in dims.symbols(guard.dim) if symbol in binders]
        placed.setdefault(graph.nodes[max(late)] if late else None, []).append(guard)
    return placed
