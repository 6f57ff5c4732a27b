"""The step that calls a CPU kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.steps import KernelStep
from opkiln.backends.cpu.codegen.kernel import Entry, Kernel
from opkiln.graph import Dim

Argument = Dim | Strided
"""A tensor is passed as the address of its first element."""


@dataclass(eq=False)
class Launch(KernelStep):
    kernel: Kernel
    arguments: Mapping[str, Argument | Sequence[Argument]]
    units: Dim
    """How many independent pieces the work has. With none, the kernel is not called."""
    cycles: Dim
    """A rough cost, which decides over how many threads it is worth spreading."""
    scratch: Dim | None = None
    """Bytes that each thread needs for itself."""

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
