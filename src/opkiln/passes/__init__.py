"""Rewrites of the graph that keep its results: casts still round, and NaN and infinity still propagate."""

from functools import partial

from opkiln.graph import Graph
from opkiln.graph.guards import Guards
from opkiln.graph.rewrite import Rule, rewrite
from opkiln.passes.attention import recognise_attention
from opkiln.passes.layout import sink_views
from opkiln.passes.normalization import recognise_normalization
from opkiln.passes.quantized import float8_products, integer_products
from opkiln.passes.simplify import simplify


def optimize(graph: Graph, everything: bool = True, narrow_attention: bool = False) -> Graph:
    """The passes that every compiling back end runs. `graph` is used up."""
    graph = rewrite(graph, simplify, Guards(graph.guards))
    attention = partial(recognise_attention, narrow=narrow_attention)
    rules: list[Rule] = [recognise_normalization, float8_products, attention, sink_views, integer_products]
    for rule in rules if everything else ():
        graph = rewrite(graph, rule)
    return graph
