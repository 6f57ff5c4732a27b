"""The step that runs a Triton kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.steps import Fault, KernelStep
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.source import KernelWriter
from opkiln.graph import Dim, DType, dtypes
from opkiln.graph.evaluate import Evaluator

MAX_INT32_INDEX = (1 << 31) - (1 << 20)
"""Up to here indices are 32-bit. The margin is for the lanes beyond the end of a last block."""


class Launch(KernelStep):
    """`emit` writes the kernel with 32-bit offsets. It runs again if a call ever needs 64-bit ones."""

    def __init__(
        self,
        name: str,
        chip: Chip,
        programs: Dim,
        emit: Callable[[KernelWriter], None],
        faults: Sequence[Fault] = (),
        warps: int = 4,
        stages: int | None = None,
    ) -> None:
        @cache
        def write(index_type: DType) -> KernelWriter:
            source = KernelWriter(name, chip, index_type)
            emit(source)
            return source

        self._write = write
        self.source = write(dtypes.int32)
        super().__init__(faults=faults if self.source.can_fault else (), label=name)
        self.programs = programs
        self.options = {"num_warps": warps, "num_stages": stages or chip.stages}

    def tensors(self) -> Iterator[Strided]:
        return iter(self.source.tensors)

    def dims(self) -> list[Dim]:
        return [self.programs, *self.source.index_bounds]

    def source_for(self, dim_value: Evaluator) -> KernelWriter:
        bounds = set(self.source.index_bounds)
        fits_int32 = all(abs(dim_value(bound)) <= MAX_INT32_INDEX for bound in bounds)
        return self.source if fits_int32 else self._write(dtypes.int64)
