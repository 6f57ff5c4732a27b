"""Lets a result take over the memory of the argument that it replaces."""

from opkiln.backends.common.scheduling.buffers import Buffer, Storage
from opkiln.backends.common.scheduling.steps import Check, HostCall, KernelStep, LoopEnd, Step


def overwrite_where_safe(steps: list[Step], successions: list[tuple[Buffer, Buffer]]) -> None:
    """For each (argument, result), if nothing reads the argument after the result is written."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    last_exit = -1  # up to here the call may still be abandoned and made again
    for index, step in enumerate(steps):
        for x in step.tensors():
            first_use.setdefault(x.buffer, index)
            last_use[x.buffer] = index
        if isinstance(step, HostCall | LoopEnd) or (isinstance(step, Check) and step.guards):
            last_exit = index
    for old, new in successions:
        index = first_use.get(new, -1)
        if index > last_exit and last_use.get(old, -1) <= index and new.storage is Storage.RESULT:
            writer = steps[index]
            if isinstance(writer, KernelStep) and (
                old not in last_use or _reads_only_where_it_writes(writer, old, new)
            ):
                new.storage, new.predecessor = Storage.SUCCESSOR, old
                last_use[old] = len(steps)


def _reads_only_where_it_writes(launch: KernelStep, old: Buffer, new: Buffer) -> bool:
    places = {(x.shape, x.strides, x.offset) for x in launch.tensors() if x.buffer in (old, new)}
    return launch.is_local and len(places) == 1
