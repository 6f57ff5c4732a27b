"""The step that runs a node in NumPy, and how the node becomes plain data for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opkiln import ops
from opkiln.backends.common import costs
from opkiln.backends.common.host_steps import Body, HostStep, ResultType, Size
from opkiln.backends.common.scheduling.buffers import Buffer, Strided
from opkiln.backends.common.scheduling.steps import Work
from opkiln.graph import Dim, Expr, Node
from opkiln.graph.dims import Symbol


@dataclass(eq=False)
class HostCall(Work):
    step: HostStep
    sizes: list[Dim]
    """What the step's `Size`s stand for."""
    bodies: Sequence[Body]
    inputs: list[Strided]
    outputs: list[Buffer]
    found: tuple[Symbol, ...]
    """The symbols for those sizes of its results that are known only once it has run."""
    on_host = True

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.found

    def tensors(self) -> Iterator[Strided]:
        yield from self.inputs
        yield from (buffer.whole for buffer in self.outputs)


def host_call(node: Node, inputs: list[Strided], outputs: list[Buffer]) -> HostCall:
    op, sizes = node.op, list[Dim]()

    def as_data(value: Any) -> Any:
        if isinstance(value, Expr):
            sizes.append(value)
            return Size(len(sizes) - 1)
        return tuple(map(as_data, value)) if type(value) is tuple else value

    finds_sizes = isinstance(op, ops.Host) and op.symbols is not None
    results = tuple(
        ResultType(dtype, (None,) * len(shape) if finds_sizes else as_data(shape))
        for dtype, shape in node.types
    )
    if isinstance(op, ops.Host):
        operator, attributes, bodies = op.operator, op.attributes, op.bodies
    else:
        operator, bodies = f"{type(op).__module__}:{type(op).__name__}", ()
        attributes = {name: as_data(value) for name, value in vars(op).items()}
    return HostCall(
        HostStep(operator, attributes, results, finds_sizes, node.source),
        sizes,
        bodies,
        inputs,
        outputs,
        op.binds,
        label=op.name,
        sources=node.sources,
        flops=costs.flops(node),
        bytes=costs.traffic(node),
    )
