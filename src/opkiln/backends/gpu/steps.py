"""What every call of a plan goes through: its steps, with neighbouring launches joined into segments."""

from functools import lru_cache

from opkiln.backends.common.host_steps import HostCaller
from opkiln.backends.common.scheduling.arena import add_stages, region_ends
from opkiln.backends.common.scheduling.buffers import Buffer, Storage
from opkiln.backends.common.scheduling.host_calls import HostCall
from opkiln.backends.common.scheduling.schedule import Schedule
from opkiln.backends.common.scheduling.steps import (
    Check,
    Fault,
    LoopStart,
    RegionEnd,
    RegionStart,
    Stage,
    Step,
    WriteDims,
)
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.elementwise import launch_write_dims
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.segments import Segment
from opkiln.graph import Graph, dims
from opkiln.ops.views import numbers

_ALIGNMENT = 256


class AwaitFaults(Step):
    """Waits for the kernels so far, and raises what any has reported."""


class Layout:
    """Where a stage's buffers lie, and the shapes of its results."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        buffers = [*stage.results, *(buffer for slab in stage.slabs for buffer in slab)]
        self.symbols = list({symbol for x in buffers for dim in x.type.shape for symbol in dims.symbols(dim)})
        self.for_sizes = lru_cache(64)(self._compute)

    def _compute(
        self, sizes: tuple[int, ...]
    ) -> tuple[int, dict[Buffer, int], dict[Buffer, tuple[int, ...]]]:
        number = dims.Substitution(dict(zip(self.symbols, sizes, strict=True)))
        end, offsets = 0, dict[Buffer, int]()
        for slab in self._stage.slabs:
            offsets |= dict.fromkeys(slab, end)
            end += (max(dims.example(number(x.bytes)) for x in slab) // _ALIGNMENT + 1) * _ALIGNMENT
        return end, offsets, {x: numbers(map(number, x.type.shape)) for x in self._stage.results}


class GpuSchedule:
    def __init__(self, graph: Graph, scheduled: Schedule, chip: Chip) -> None:
        self.graph, self.inputs, self.outputs = graph, scheduled.inputs, scheduled.outputs
        self.touched = {x.buffer for step in scheduled.steps for x in step.tensors()}
        self.steps: list[Step] = []
        self.faults: list[Fault] = []
        self._gather(add_stages(scheduled.steps), chip)
        ends = region_ends(self.steps)
        self.partners = ends | {end: start for start, end in ends.items()}
        """For each end of a region, the index of the other."""
        self.host_callers = {x: HostCaller(x.step, x.bodies) for x in self.steps if isinstance(x, HostCall)}
        self.layouts = {step: Layout(step) for step in self.steps if isinstance(step, Stage)}

    def _gather(self, steps: list[Step], chip: Chip) -> None:
        """Joins neighbouring launches into segments."""
        open_regions: list[Step] = []
        may_have_failed = False
        for step in steps:
            if isinstance(step, WriteDims):
                step = launch_write_dims(chip, step)
            if isinstance(step, Launch):
                # A call that fails on its data must leave the state that it updates in place as it was.
                if may_have_failed and any(x.buffer.storage is Storage.SUCCESSOR for x in step.tensors()):
                    self.steps.append(AwaitFaults())
                    may_have_failed = False
                if not (self.steps and isinstance(segment := self.steps[-1], Segment)):
                    self.steps.append(
                        segment := Segment(repeats=not any(isinstance(x, LoopStart) for x in open_regions))
                    )
                segment.launches[step] = len(self.faults) + 1
                self.faults += step.faults
                may_have_failed |= bool(step.faults)
            elif not isinstance(step, Check) or step.guards:
                if isinstance(step, RegionStart):
                    open_regions.append(step)
                elif isinstance(step, RegionEnd):
                    open_regions.pop()
                self.steps.append(step)
