"""Rewrites of the graph that keep its results: casts still round, and NaN and infinity still propagate."""

from opkiln.graph import Graph
from opkiln.graph.guards import Guards
from opkiln.graph.rewrite import Rule, rewrite
from opkiln.passes.attention import recognise_attention
from opkiln.passes.layout import sink_views
from opkiln.passes.normalization import recognise_normalization
from opkiln.passes.quantized import float8_products, integer_products
from opkiln.passes.simplify import simplify

PASSES: list[Rule] = [
    recognise_normalization,
    recognise_attention,
    sink_views,
    integer_products,
    float8_products,
]


def optimize(graph: Graph, everything: bool = True) -> Graph:
    """The passes that every compiling back end runs. `graph` is used up."""
    graph = rewrite(graph, simplify, Guards(graph.guards))
    for rule in PASSES if everything else ():
        graph = rewrite(graph, rule)
    return graph
