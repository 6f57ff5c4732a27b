"""A real GPU. PyTorch supplies its memory, streams and graphs, and computes nothing."""

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton

from opkiln.backends.gpu import compiler
from opkiln.backends.gpu.capture import capture
from opkiln.backends.gpu.chip import chip_for
from opkiln.backends.gpu.device import Device, DeviceTensor, KernelCall, Memory
from opkiln.errors import InputError, ResourceError

_MIN_BYTES = 16
"""An empty tensor still needs an address that Triton accepts."""


class TorchDevice(Device):
    """PyTorch's current GPU. Work goes on the calling thread's current stream."""

    def __init__(self) -> None:
        super().__init__()
        self.number = torch.cuda.current_device()
        self.name, self._torch_device = torch.cuda.get_device_name(), torch.device("cuda", self.number)
        target = triton.runtime.driver.active.get_current_target()
        self.chip = chip_for(target.backend, target.arch)

    @torch.inference_mode(False)  # or it could not be written once the caller has left that mode
    def allocate(self, size: int) -> Memory:
        total = torch.cuda.get_device_properties(self._torch_device).total_memory
        try:
            if size <= total:
                data = torch.empty(max(size, _MIN_BYTES), dtype=torch.uint8, device=self._torch_device)
                return Memory(data.data_ptr(), size, data)
        except torch.OutOfMemoryError:
            total = torch.cuda.mem_get_info(self._torch_device)[0]
        raise ResourceError(f"a tensor needs {size:,} bytes, and {self.name} has {total:,} to give")

    def borrow(self, address: int, size: int) -> Memory:
        if not size:
            return self.allocate(0)
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        data = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._torch_device)
        return Memory(address, size, data)

    def write(self, memory: Memory, data: np.ndarray) -> None:
        # PyTorch warns that it might write to a read-only array. It only reads this one.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            memory.owner[: len(data)].copy_(torch.from_numpy(data))

    def read(self, memory: Memory, start: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        torch.from_numpy(data).copy_(memory.owner[start : start + size])
        return data

    def launch(self, call: KernelCall) -> None:
        with torch.cuda.device(self.number):
            compiler.run(call, self.chip.vendor)

    @torch.inference_mode(False)
    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        def launch_all() -> None:
            for call in calls:
                self.launch(call)

        # `torch.cuda.graph` would empty the allocator's cache, and so change the addresses of the next call.
        with torch.cuda.device(self.number), torch.cuda.stream(torch.cuda.Stream(self._torch_device)):
            return capture(torch.cuda.CUDAGraph, launch_all)

    def time(self, call: KernelCall) -> float:
        replay, stream = self.record([call]), torch.cuda.current_stream(self._torch_device)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        replay()  # a launch from Python would take longer than most kernels
        stop.record(stream)
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    def wait(self) -> None:
        torch.cuda.current_stream(self._torch_device).synchronize()

    def export(self, tensor: DeviceTensor) -> Any:
        if not hasattr(torch, tensor.dtype.name):
            raise BufferError(f"DLPack cannot carry {tensor.dtype}")
        return tensor.memory.owner[: tensor.nbytes].view(getattr(torch, tensor.dtype.name)).view(tensor.shape)

    def adopt(self, array: Any) -> tuple[DeviceTensor, tuple[int, ...], tuple[int, ...]]:
        tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
        if tensor.device != self._torch_device:
            raise InputError(f"a tensor is on {tensor.device}, and opkiln uses {self._torch_device}")
        shape, strides = tuple(tensor.shape), tensor.stride()
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        if not tensor.numel():
            return self.empty((0,), dtype), shape, strides
        length = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        data = tensor.as_strided((length,), (1,)).view(torch.uint8)
        return DeviceTensor((length,), dtype, Memory(data.data_ptr(), len(data), data), self), shape, strides
