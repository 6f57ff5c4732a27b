"""A device that compiles each kernel for a GPU that is not here, just as a launch would, and runs nothing.

It needs a process in which TRITON_INTERPRET is not set.
"""

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from opkiln.backends.gpu import compiler
from opkiln.backends.gpu.chip import chip_for
from opkiln.backends.gpu.device import Device, Memory
from opkiln.backends.gpu.interpreted import InterpretedDevice

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 86, 89, 90, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


class Driver:
    def __init__(self, name):
        self.get_current_target = lambda: TARGETS[name]
        self.get_current_device = lambda: name
        self.get_current_stream = lambda device: 0


class OfflineDevice(InterpretedDevice):
    def __init__(self, name):
        Device.__init__(self)
        self.name, self.chip = name, chip_for(TARGETS[name].backend, TARGETS[name].arch)
        self.kernels = []

    def allocate(self, size):
        data = np.zeros(size + 256, np.uint8)  # pages that are never touched cost nothing
        data = data[-data.ctypes.data % 256 :]
        return Memory(data.ctypes.data, size, data)

    def launch(self, call):
        triton.runtime.driver.set_active(Driver(self.name))
        self.kernels.append(compiler.run(call, self.chip.vendor, only_compile=True))
