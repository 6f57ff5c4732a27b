"""A graph compiled for a GPU: its steps, with neighbouring launches joined into segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opkiln.backends.constants import Recipe
from opkiln.backends.gpu.device import DeviceTensor
from opkiln.backends.gpu.frame import AwaitFaults, Frame, Timings, Workspace
from opkiln.backends.gpu.kernels.elementwise import launch_write_dims
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.segments import Segment
from opkiln.backends.plan import Plan, StepProfile
from opkiln.backends.scheduling.arena import add_stages
from opkiln.backends.scheduling.buffers import Buffer, Home
from opkiln.backends.scheduling.schedule import schedule
from opkiln.backends.scheduling.steps import (
    Check,
    Fault,
    LoopEnd,
    LoopStart,
    Stage,
    Step,
    WriteDims,
)
from opkiln.graph import Graph, Value, dims
from opkiln.ops.views import numbers

if TYPE_CHECKING:
    from opkiln.backends.gpu.backend import GpuBackend

_ALIGNMENT = 256


class Layout:
    """Where a stage's buffers lie, and the shapes of its results."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        buffers = [*stage.results, *(buffer for region in stage.regions for buffer in region)]
        self.symbols = list({symbol for x in buffers for dim in x.type.shape for symbol in dims.symbols(dim)})
        self.for_sizes = lru_cache(64)(self._compute)

    def _compute(
        self, sizes: tuple[int, ...]
    ) -> tuple[int, dict[Buffer, int], dict[Buffer, tuple[int, ...]]]:
        number = dims.Substitution(dict(zip(self.symbols, sizes, strict=True)))
        end, offsets = 0, dict[Buffer, int]()
        for region in self._stage.regions:
            offsets |= dict.fromkeys(region, end)
            end += (max(dims.example(number(x.bytes)) for x in region) // _ALIGNMENT + 1) * _ALIGNMENT
        return end, offsets, {x: numbers(map(number, x.type.shape)) for x in self._stage.results}


class GpuPlan(Plan):
    def __init__(self, graph: Graph, backend: GpuBackend) -> None:
        self.graph, self._backend = graph, backend
        self._recipes: dict[Value, Recipe] = {}
        self._uploaded: dict[int, DeviceTensor] = {}
        scheduled = schedule(graph, backend.kernels, lambda x: backend.constants.fold(x, self._recipes))
        self.inputs, self.outputs = scheduled.inputs, scheduled.outputs
        self.touched = {x.buffer for step in scheduled.steps for x in step.tensors()}
        self.steps: list[Step] = []
        self.faults: list[Fault] = []
        self.partners: dict[int, int] = {}
        """For each end of a loop, the index of the other."""
        self._gather(add_stages(scheduled.steps))
        self.layouts = {step: Layout(step) for step in self.steps if isinstance(step, Stage)}

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        return self._run(arguments, None)[0]

    def profile(self, arguments: Sequence[Any], runs: int) -> list[StepProfile]:
        seconds: Timings = {}
        _, frame = self._run(arguments, None)  # compiles
        for _ in range(runs):
            self._run(arguments, seconds)
        steps = (step.profile(total / runs, frame.number) for step, total in seconds.items())
        return [replace(x, kernel=f"{x.kernel} on the CPU") if x.host else x for x in steps]

    def constant(self, array: np.ndarray) -> DeviceTensor:
        """On the device, where all plans of the session share it."""
        if (key := id(array)) not in self._uploaded:
            shared = self._backend.uploaded
            self._uploaded.setdefault(
                key, shared.get(key) or shared.setdefault(key, self._backend.resident(array))
            )
        return self._uploaded[key]

    def _run(self, arguments: Sequence[Any], seconds: Timings | None) -> tuple[list[Any], Frame]:
        device, idle = self._backend.device, self._backend.idle_workspaces
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(device.upload(np.zeros(2, np.int64)))
        frame = Frame(self, device, workspace, seconds)
        try:
            return frame.run(arguments), frame
        finally:
            if frame.is_settled:
                idle.append(workspace)

    def _gather(self, steps: list[Step]) -> None:
        """Joins neighbouring launches into segments."""
        open_loops: list[int] = []
        may_have_failed = False
        for step in steps:
            if isinstance(step, WriteDims):
                step = launch_write_dims(self._backend.device.chip, step)
            if isinstance(step, Launch):
                # A call that fails on its data must leave the state that it updates in place as it was.
                if may_have_failed and any(x.buffer.home is Home.SUCCESSOR for x in step.tensors()):
                    self.steps.append(AwaitFaults())
                    may_have_failed = False
                if not (self.steps and isinstance(segment := self.steps[-1], Segment)):
                    self.steps.append(segment := Segment(repeats=not open_loops))
                segment.launches[step] = len(self.faults) + 1
                self.faults += step.faults
                may_have_failed |= bool(step.faults)
            elif not isinstance(step, Check) or step.guards:
                if isinstance(step, LoopStart):
                    open_loops.append(len(self.steps))
                elif isinstance(step, LoopEnd):
                    start = open_loops.pop()
                    self.partners |= {start: len(self.steps), len(self.steps): start}
                self.steps.append(step)
