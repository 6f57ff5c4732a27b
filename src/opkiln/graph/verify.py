"""What must be true of every graph, as a check that runs."""

from opkiln.graph import dims
from opkiln.graph.nodes import Graph, Region, TensorType, Value

is_on = False
"""Whether every rewrite is followed by `verify`. The tests turn it on."""


def verify(graph: Graph, visible: frozenset[Value] = frozenset(), after: str = "lowering") -> None:
    """Values are defined before they are read, and have the types that their operations give them."""
    defined = {*visible, *graph.inputs}
    for node in graph.nodes:
        assert defined.issuperset(node.inputs), f"after {after}, {node.op.name} reads an undefined value"
        types = node.op.infer(*node.inputs)
        for value, type in zip(node.outputs, types if isinstance(types, list) else [types], strict=True):
            assert _in_example(value.type) == _in_example(type), f"after {after}, {value} should be {type}"
        if isinstance(node.op, Region):
            for body in node.op.bodies:
                verify(body, frozenset(node.inputs), after)
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs), f"after {after}, an output is never defined"


def _in_example(type: TensorType) -> TensorType:
    # Guards can make dims equal that are spelled differently.
    return TensorType(type.dtype, tuple(map(dims.example, type.shape)))
