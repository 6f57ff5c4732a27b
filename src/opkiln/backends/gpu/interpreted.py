"""The device that `TRITON_INTERPRET=1` gives: the same kernels, which Triton runs in NumPy."""

import builtins
import ctypes
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from opkiln.backends.gpu import compiler
from opkiln.backends.gpu.chip import INTERPRETER
from opkiln.backends.gpu.device import Device, DevicePointer, DeviceTensor, KernelCall, Memory
from opkiln.errors import InputError, ResourceError, UnsupportedError
from opkiln.graph import dtypes
from opkiln.ops.arithmetic import FUNCTIONS
from opkiln.system.memory import aligned_empty, memory_limit


class _Libdevice:
    """The interpreter cannot call a GPU's math library, so this stands in for it."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in FUNCTIONS:
            function = FUNCTIONS[name].reference
        else:
            function = np.rint if name == "nearbyint" else getattr(np, name)

        def apply(*blocks: Any) -> Any:
            result = function(*(x.handle.data for x in blocks))
            return tl.tensor(TensorHandle(result, blocks[0].dtype), blocks[0].type)

        return apply


def _range(start: Any, stop: Any, step: int) -> range:
    """Triton 3.6 cannot turn its scalars into integers under a recent NumPy."""
    return builtins.range(start.handle.data.item(), stop.handle.data.item(), step)


@lru_cache(4096)
def _defined(name: str, text: str) -> Any:
    return compiler.define(name, text, libdevice=_Libdevice(), range=_range)


def _as_argument(x: DevicePointer | int) -> Any:
    """Given a tensor, the interpreter would insist on one of PyTorch's."""
    if not isinstance(x, DevicePointer):
        return tl.tensor(TensorHandle(np.array([x], np.int64), tl.int64), tl.int64)
    type = tl.pointer_type(compiler.element_type(x))
    return tl.tensor(TensorHandle(np.array([x.address], np.uint64), type), type)


class InterpretedDevice(Device):
    name = "Triton's interpreter"
    chip = INTERPRETER

    def __init__(self) -> None:
        super().__init__()
        if not isinstance(tl.zeros, InterpretedFunction):
            raise UnsupportedError("TRITON_INTERPRET=1 must be set before Triton is first imported")
        # Its checks for overflow report only when debugging, yet take most of the time.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    def allocate(self, size: int) -> Memory:
        if size > memory_limit():
            raise ResourceError(f"a tensor needs {size:,} bytes, and this machine has {memory_limit():,}")
        data = aligned_empty((max(size, 1),), dtypes.uint8)
        return Memory(data.ctypes.data, size, data)

    def borrow(self, address: int, size: int) -> Memory:
        return Memory(address, size, np.asarray((ctypes.c_uint8 * size).from_address(address)))

    def write(self, memory: Memory, data: np.ndarray) -> None:
        memory.owner[: len(data)] = data

    def read(self, memory: Memory, start: int, size: int) -> np.ndarray:
        return memory.owner[start : start + size].copy()

    def launch(self, call: KernelCall) -> None:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            _defined(call.name, call.text)[(call.programs,)](*map(_as_argument, call.arguments))

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        def replay() -> None:
            for call in calls:
                self.launch(call)

        return replay

    def time(self, call: KernelCall) -> float:
        start = time.perf_counter()
        self.launch(call)
        return time.perf_counter() - start

    def wait(self) -> None:
        """A launch is done when it returns."""

    def export(self, tensor: DeviceTensor) -> Any:
        return tensor.memory.owner[: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)

    def adopt(self, array: Any) -> tuple[DeviceTensor, tuple[int, ...], tuple[int, ...]]:
        raise InputError("under TRITON_INTERPRET=1 tensors must be in the host's memory, not on a GPU")
