"""The step that runs a Triton kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.steps import Fault, KernelStep
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.source import Source
from opkiln.graph import Dim, DType, dtypes
from opkiln.graph.evaluate import Evaluator

NARROW_REACH = (1 << 31) - (1 << 20)
"""Up to here indices are 32-bit. The margin is for the lanes beyond the end of a last block."""


class Launch(KernelStep):
    """`emit` writes the kernel. It runs once more if a call ever needs 64-bit offsets."""

    def __init__(
        self,
        name: str,
        chip: Chip,
        programs: Dim,
        emit: Callable[[Source], None],
        faults: Sequence[Fault] = (),
        warps: int = 4,
        stages: int | None = None,
    ) -> None:
        @cache
        def written(index_type: DType) -> Source:
            source = Source(name, chip, index_type)
            emit(source)
            return source

        self._written, self.source = written, written(dtypes.int32)
        super().__init__(faults=faults if self.source.checks else (), label=name)
        self.programs, self.options = programs, {"num_warps": warps, "num_stages": stages or chip.stages}

    def tensors(self) -> Iterator[Strided]:
        return iter(self.source.tensors)

    def dims(self) -> list[Dim]:
        return [self.programs, *self.source.reaches]

    def source_for(self, dim_value: Evaluator) -> Source:
        is_narrow = all(abs(dim_value(dim)) <= NARROW_REACH for dim in dict.fromkeys(self.source.reaches))
        return self.source if is_narrow else self._written(dtypes.int64)
