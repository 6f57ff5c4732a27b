"""Segments: consecutive launches with no Python between them, which are replayed as CUDA graphs.

A CUDA graph has its sizes and addresses built in, so a segment keeps one for each combination that it has
seen twice. PyTorch's allocator returns the same addresses call after call, so soon every call only replays.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from opkiln.backends.common.scheduling.buffers import Buffer, Storage
from opkiln.backends.common.scheduling.steps import Step
from opkiln.backends.gpu.device import Device, DevicePointer, KernelCall
from opkiln.backends.gpu.launch import Launch
from opkiln.graph import dims, dtypes
from opkiln.graph.dims import Atom, Symbol

STATUS_BYTES = 16
_MAX_GRAPHS = 32


class Bindings(Protocol):
    """The numbers and addresses of one call of a plan."""

    symbols: dict[Atom, int]

    def address(self, buffer: Buffer) -> int: ...

    def workspace_key(self) -> tuple[object, ...]:
        """What determines the address of every arena buffer, and of the status words."""

    @property
    def status_address(self) -> int: ...


@dataclass
class _Seen:
    calls: list[KernelCall]
    replay: Callable[[], None] | None = None


class Segment(Step):
    """`repeats` is false in a loop, where every pass has other numbers."""

    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats
        self.launches: dict[Launch, int] = {}
        """Each with the number of its first fault."""
        self._seen: OrderedDict[tuple[object, ...], _Seen] = OrderedDict()

    @cached_property
    def can_fail(self) -> bool:
        return any(launch.faults for launch in self.launches)

    @cached_property
    def _symbols(self) -> list[Symbol]:
        return list(
            {symbol for launch in self.launches for dim in launch.dims() for symbol in dims.symbols(dim)}
        )

    @cached_property
    def _per_call_buffers(self) -> list[Buffer]:
        buffers = {x.buffer: None for launch in self.launches for x in launch.tensors()}
        return [buffer for buffer in buffers if buffer.storage not in (Storage.ARENA, Storage.CONSTANT)]

    def run(self, device: Device, bindings: Bindings) -> None:
        sizes = [bindings.symbols[symbol] for symbol in self._symbols]
        addresses = [bindings.address(buffer) for buffer in self._per_call_buffers]
        key = (*sizes, *addresses, *bindings.workspace_key())
        with device.lock:
            if (seen := self._seen.get(key)) is None:
                calls = [call for _, call in self.calls(bindings)]
                for call in calls:
                    device.launch(call)
                if self.repeats:
                    self._seen[key] = _Seen(calls)
                if len(self._seen) > _MAX_GRAPHS:
                    self._seen.popitem(last=False)
            elif seen.calls:
                self._seen.move_to_end(key)
                seen.replay = seen.replay or device.record(seen.calls)
                seen.replay()

    def calls(self, bindings: Bindings) -> Iterator[tuple[Launch, KernelCall]]:
        """Each launch that has any work, with its arguments for this call."""
        number = dims.Substitution(bindings.symbols)
        for launch, first_fault in self.launches.items():
            if (programs := dims.example(number(launch.programs))) <= 0:
                continue
            source = launch.source_for(number)
            pointers = [
                DevicePointer(bindings.address(x), dims.example(number(x.bytes)), x.type.dtype)
                for x in source.buffers
            ]
            sizes = [dims.example(number(size)) for size in source.sizes]
            if source.can_fault:
                pointers.append(DevicePointer(bindings.status_address, STATUS_BYTES, dtypes.int64))
                sizes.append(first_fault)
            yield (
                launch,
                KernelCall(source.name, source.text(), programs, (*pointers, *sizes), launch.options),
            )
