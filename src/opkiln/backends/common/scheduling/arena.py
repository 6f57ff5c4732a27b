"""Sharing memory between buffers that are never alive together.

Sizes are symbolic, so buffers are not given offsets but *regions*, chosen by the example's sizes. In
each call a region is as large as its largest buffer. A size that depends on data is known only midway,
so a plan may have several stages, each with an arena of its own.
"""

from dataclasses import dataclass

from opkiln.backends.common.scheduling.buffers import Buffer, Storage
from opkiln.backends.common.scheduling.steps import LoopEnd, LoopStart, Stage, Step
from opkiln.graph import dims
from opkiln.graph.dims import Symbol


@dataclass
class _Region:
    buffers: list[Buffer]
    bytes: int
    free_after: int


def add_stages(steps: list[Step]) -> list[Step]:
    """The steps with a `Stage` after the entry guards, and wherever new sizes are first needed."""
    lifetimes, loops = _lifetimes(steps)
    born: dict[int, list[Buffer]] = {}
    for buffer, (first, _) in lifetimes.items():
        born.setdefault(first, []).append(buffer)

    stage, regions, fresh = Stage(), list[_Region](), set[Symbol]()
    staged: list[Step] = [steps[0], stage]
    for index, step in enumerate(steps[1:], 1):
        upcoming = (x for i in range(index, loops.get(index, index) + 1) for x in born.get(i, ()))
        if fresh and any(not fresh.isdisjoint(dims.symbols(dim)) for x in upcoming for dim in x.type.shape):
            stage, regions, fresh = Stage(), [], set()
            staged.append(stage)
        for buffer in born.get(index, ()):
            if buffer.storage == Storage.RESULT:
                stage.results.append(buffer)
            else:
                _assign(buffer, *lifetimes[buffer], regions, stage)
        staged.append(step)
        fresh.update(step.binds)
    return staged


def arena_bytes(steps: list[Step]) -> int:
    """In the example call."""
    regions = (region for step in add_stages(steps) if isinstance(step, Stage) for region in step.regions)
    return sum(max(dims.example(buffer.bytes) for buffer in region) for region in regions)


def _lifetimes(steps: list[Step]) -> tuple[dict[Buffer, tuple[int, int]], dict[int, int]]:
    """The first and last step of each buffer, and the last step of each loop by its first."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    loops, open_loops = {}, []
    enclosing: list[tuple[int, ...]] = []  # for each step, the starts of the loops that hold it
    for index, step in enumerate(steps):
        for x in step.tensors():
            if x.buffer.storage in (Storage.ARENA, Storage.RESULT):
                lifetimes[x.buffer] = lifetimes.get(x.buffer, (index,))[0], index
        if isinstance(step, LoopStart):
            open_loops.append(index)
        enclosing.append(tuple(open_loops))
        if isinstance(step, LoopEnd):
            loops[open_loops.pop()] = index
    # What crosses a loop's edge must survive every pass.
    for buffer, (first, last) in lifetimes.items():
        for start in {*enclosing[first], *enclosing[last]}:
            if not start < first <= last < loops[start]:
                lifetimes[buffer] = min(lifetimes[buffer][0], start), max(lifetimes[buffer][1], loops[start])
    return lifetimes, loops


def _assign(buffer: Buffer, first: int, last: int, regions: list[_Region], stage: Stage) -> None:
    size = dims.example(buffer.bytes)
    free = [region for region in regions if region.free_after < first]
    # The best fit, and among equals the one that is most likely still in cache.
    region = min(free, key=lambda r: (r.bytes < size, abs(r.bytes - size), -r.free_after), default=None)
    if region is None:
        regions.append(region := _Region([], 0, 0))
        stage.regions.append(region.buffers)
    region.buffers.append(buffer)
    region.bytes, region.free_after = max(region.bytes, size), last
