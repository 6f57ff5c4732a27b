"""The steps of a plan, before they are assembled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opkiln.backends.buffers import Buffer, Strided
from opkiln.backends.cpu.codegen.kernel import Entry, Kernel
from opkiln.graph import Dim, Guard, Node, Shape
from opkiln.graph.dims import Symbol

Argument = Dim | Strided
"""A tensor is passed as the address of its first element."""


@dataclass(eq=False)
class Step:
    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their values here."""
        return ()

    def tensors(self) -> Iterator[Strided]:
        """Everything that the step reads or writes."""
        return iter(())


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    arguments: Mapping[str, Argument | Sequence[Argument]]
    units: Dim
    """How many independent pieces the work has. With none, the kernel is not called."""
    cycles: Dim
    """A rough cost, which decides over how many threads it is worth spreading."""
    scratch: Dim | None = None
    """Bytes that each thread needs for itself."""
    faults: Sequence[tuple[str, str | None]] = ()
    """For each check in the kernel, its message and the model's node to blame."""
    nodes: Sequence[Node] = ()
    label: str = ""
    flops: Dim = 0
    bytes: Dim = 0
    """With `nodes`, `label` and `flops`, for profiles."""

    @property
    def entry(self) -> Entry:
        items = self.arguments.items()
        return Entry(
            self.kernel, tuple((name, len(x) if isinstance(x, Sequence) else None) for name, x in items)
        )

    def flat_arguments(self) -> list[Argument]:
        return [
            x
            for value in self.arguments.values()
            for x in (value if isinstance(value, Sequence) else [value])
        ]

    def tensors(self) -> Iterator[Strided]:
        return (x for x in self.flat_arguments() if isinstance(x, Strided))


@dataclass(eq=False)
class HostCall(Step):
    """A node that runs in NumPy."""

    node: Node
    inputs: list[Strided]
    outputs: list[Buffer]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.node.op.binds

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
