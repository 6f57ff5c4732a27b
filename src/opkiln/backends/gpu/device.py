"""A GPU's memory and queue of work, and the tensors that live there."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opkiln.backends.gpu.chip import Chip
from opkiln.graph import DType
from opkiln.host.resident import Resident


class Memory(NamedTuple):
    address: int
    size: int
    owner: Any
    """The array of bytes that keeps it allocated."""


class Pointer(NamedTuple):
    address: int
    size: int
    """In bytes."""
    dtype: DType


class Call(NamedTuple):
    """A kernel with the numbers and addresses of one run."""

    name: str
    text: str
    programs: int
    arguments: tuple[Pointer | int, ...]
    options: dict[str, int]


class Device(ABC):
    name: str
    chip: Chip
    number = 0

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while launching: a graph being recorded, and Triton's interpreter, take one thread's work."""

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """A `ResourceError` if there is no room."""

    @abstractmethod
    def borrow(self, address: int, size: int) -> Memory:
        """What someone else has allocated, and keeps alive."""

    @abstractmethod
    def write(self, memory: Memory, data: np.ndarray) -> None:
        """Bytes, to its start."""

    @abstractmethod
    def read(self, memory: Memory, start: int, size: int) -> np.ndarray:
        """A copy of those bytes, once the work before is done."""

    @abstractmethod
    def launch(self, call: Call) -> None: ...

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """What launches them all, as often as it is called. Each has been launched before."""

    @abstractmethod
    def time(self, call: Call) -> float:
        """Launches it, and gives its seconds."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def export(self, tensor: DeviceTensor) -> Any:
        """An array with `__dlpack__` over the same memory."""

    @abstractmethod
    def adopt(self, array: Any) -> tuple[DeviceTensor, tuple[int, ...], tuple[int, ...]]:
        """Another library's DLPack tensor: the vector that it spans, its shape, and its strides in that."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceTensor:
        return DeviceTensor(shape, dtype, self.allocate(math.prod(shape) * dtype.itemsize), self)

    def upload(self, array: np.ndarray) -> DeviceTensor:
        tensor = self.empty(array.shape, array.dtype)
        tensor.assign(array)
        return tensor


@dataclass(frozen=True, eq=False)
class DeviceTensor(Resident):
    """A dense tensor in a GPU's memory. DLPack shares it with other libraries, and `numpy()` copies it."""

    shape: tuple[int, ...]
    dtype: DType
    memory: Memory
    device: Device

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device.name}>"

    def numpy(self) -> np.ndarray:
        return self.device.read(self.memory, 0, self.nbytes).view(self.dtype).reshape(self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> DeviceTensor:
        """The start of the same memory."""
        return replace(self, shape=shape)

    def overlaps(self, other: DeviceTensor) -> bool:
        return max(x.memory.address for x in (self, other)) < min(
            x.memory.address + x.nbytes for x in (self, other)
        )

    def assign(self, source: np.ndarray | DeviceTensor) -> None:
        """From a tensor of the same type and shape."""
        if isinstance(source, DeviceTensor):
            self.memory.owner[: self.nbytes] = source.memory.owner[: self.nbytes]
            self.device.wait()
        else:
            self.device.write(self.memory, np.ascontiguousarray(source).reshape(-1).view(np.uint8))

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.export(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.export(self).__dlpack_device__()
