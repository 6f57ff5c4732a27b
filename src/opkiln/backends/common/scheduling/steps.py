"""The steps of a plan, before they are assembled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opkiln.backends.common.plan import StepProfile, host_profile
from opkiln.backends.common.scheduling.buffers import Buffer, Strided
from opkiln.graph import Dim, Guard, Node, Shape
from opkiln.graph.dims import Symbol
from opkiln.graph.evaluate import Evaluator

Fault = tuple[str, str | None]
"""The message of a check in a kernel, and the model's node to blame."""


@dataclass(eq=False)
class Step:
    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their values here."""
        return ()

    def tensors(self) -> Iterator[Strided]:
        """Everything that the step reads or writes."""
        return iter(())


@dataclass(eq=False, kw_only=True)
class KernelStep(Step):
    """A call of generated code."""

    faults: Sequence[Fault] = ()
    is_local: bool = False
    """Whether it reads each tensor only at the place that it is about to write."""
    nodes: Sequence[Node] = ()
    label: str = ""
    flops: Dim = 0
    bytes: Dim = 0
    """With `nodes`, `label` and `flops`, for profiles."""

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source for node in self.nodes for source in node.sources))

    def profile(self, seconds: float, number: Evaluator) -> StepProfile:
        return StepProfile(self.label, self.sources, seconds, number(self.flops), number(self.bytes), False)


@dataclass(eq=False)
class HostCall(Step):
    """A node that runs in NumPy."""

    node: Node
    inputs: list[Strided]
    outputs: list[Buffer]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.node.op.binds

    def profile(self, seconds: float, number: Evaluator) -> StepProfile:
        return host_profile(self.node, seconds, number)

    def tensors(self) -> Iterator[Strided]:
        yield from self.inputs
        yield from (buffer.whole for buffer in self.outputs)


@dataclass(eq=False)
class WriteDims(Step):
    elements: Shape
    target: Strided

    def tensors(self) -> Iterator[Strided]:
        yield self.target


@dataclass(eq=False)
class ReadDims(Step):
    symbols: tuple[Symbol, ...]
    source: Strided

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def tensors(self) -> Iterator[Strided]:
        yield self.source


@dataclass(eq=False)
class Check(Step):
    guards: Sequence[Guard]


@dataclass(eq=False)
class Stage(Step):
    """Symbols have just been bound, so the buffers that come next can be sized and allocated."""

    results: list[Buffer] = field(default_factory=list)
    regions: list[list[Buffer]] = field(default_factory=list)
    """Arena buffers. Those in one region are never alive together, and share its memory."""


@dataclass(eq=False)
class LoopStart(Step):
    counter: Symbol
    trips: Dim
    condition: Strided

    def tensors(self) -> Iterator[Strided]:
        yield self.condition


@dataclass(eq=False)
class LoopEnd(Step):
    pass
