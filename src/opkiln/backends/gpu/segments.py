"""Runs of launches with no Python between them, which are replayed as CUDA graphs.

A graph holds numbers and addresses, so each is kept under those. An allocator hands the same addresses
out call after call, so a model in steady use soon only replays.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from opkiln.backends.common.scheduling.buffers import Buffer, Storage
from opkiln.backends.common.scheduling.steps import Step
from opkiln.backends.gpu.device import Call, Device, Pointer
from opkiln.backends.gpu.launch import Launch
from opkiln.graph import dims, dtypes
from opkiln.graph.dims import Atom, Symbol

STATUS_BYTES = 16
_KEPT = 32


class Bindings(Protocol):
    """The numbers and addresses of one call of a plan."""

    symbols: dict[Atom, int]

    def address(self, buffer: Buffer) -> int: ...

    def workspace_key(self) -> tuple[object, ...]:
        """Settles the address of every arena buffer, and of the status."""

    @property
    def status_address(self) -> int: ...


@dataclass
class _Seen:
    calls: list[Call]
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
    def _moving_buffers(self) -> list[Buffer]:
        buffers = {x.buffer: None for launch in self.launches for x in launch.tensors()}
        return [buffer for buffer in buffers if buffer.storage not in (Storage.ARENA, Storage.CONSTANT)]

    def run(self, device: Device, bindings: Bindings) -> None:
        numbers = map(bindings.symbols.__getitem__, self._symbols)
        key = *numbers, *map(bindings.address, self._moving_buffers), *bindings.workspace_key()
        with device.lock:
            if (seen := self._seen.get(key)) is None:
                calls = [call for _, call in self.calls(bindings)]
                for call in calls:
                    device.launch(call)
                if self.repeats:
                    self._seen[key] = _Seen(calls)
                if len(self._seen) > _KEPT:
                    self._seen.popitem(last=False)
            elif seen.calls:
                self._seen.move_to_end(key)
                seen.replay = seen.replay or device.record(seen.calls)
                seen.replay()

    def calls(self, bindings: Bindings) -> Iterator[tuple[Launch, Call]]:
        """Those that have any work."""
        number = dims.Substitution(bindings.symbols)
        for launch, first_fault in self.launches.items():
            if (programs := dims.example(number(launch.programs))) <= 0:
                continue
            source = launch.source_for(number)
            pointers = [
                Pointer(bindings.address(x), dims.example(number(x.bytes)), x.type.dtype)
                for x in source.buffers
            ]
            sizes = [dims.example(number(size)) for size in source.sizes]
            if source.checks:
                pointers.append(Pointer(bindings.status_address, STATUS_BYTES, dtypes.int64))
                sizes.append(first_fault)
            yield launch, Call(source.name, source.text(), programs, (*pointers, *sizes), launch.options)
