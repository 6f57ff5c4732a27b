"""Microkernels whose panels stay narrow in memory, and widen to float32 in registers.

With few rows, as in text generation, a product is only as fast as its weights can be read. With many, the
first tile saves the panel as it has widened it, and the others read that.
"""

from dataclasses import dataclass

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.cpu.codegen.emitter import Emitter, Variable
from opkiln.backends.cpu.codegen.values import Pointer, Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, Step
from opkiln.graph import DType
from opkiln.graph.dtypes import float16, float32, int32, uint8


@dataclass(frozen=True)
class NarrowMicrokernel(Microkernel):
    @property
    def widened(self) -> Microkernel:
        return Microkernel(self.dtype, self.lanes, self.vectors, self.height)


@dataclass(frozen=True)
class HalfMicrokernel(NarrowMicrokernel):
    stored: DType = float16

    @property
    def panel_step(self) -> int:
        return self.width * self.stored.itemsize

    def columns(self, k: Emitter, address: Reg) -> list[Reg]:
        row = Pointer(address, self.stored)
        return [convert.widen(row.load(v * self.lanes, self.lanes), k.target) for v in range(self.vectors)]


@dataclass(frozen=True)
class CodedMicrokernel(NarrowMicrokernel):
    """A weight is `(code - zero) * scale`. A panel is a series of blocks, each of them:

    scales    float32[width]
    zeros     float32[width]
    codes     uint8[block, width], or [block, width / 2] where a byte serves two neighbouring vectors
    """

    bits: int = 8
    block: int = 32

    @property
    def panel_step(self) -> int:
        return self.width * self.bits // 8 + 8 * self.width // self.block

    def walk(self, k: Emitter, right: Variable, height: int, step: Step) -> None:
        lanes, depth = self.lanes, k.parameters[3]
        for first in k.range(0, depth, self.block):
            header = Pointer(right.value, float32)
            codes = (header + 2 * self.width).to(uint8)
            for index in k.range(self.block):
                row = codes + index * (self.width * self.bits // 8)
                loaded = [row.load(v * lanes, lanes).to(int32) for v in range(self.vectors * self.bits // 8)]
                if self.bits == 4:
                    loaded = [half for pair in loaded for half in (pair & 15, pair >> 4)]
                columns = [
                    (code.to(float32) - header.load(self.width + v * lanes, lanes))
                    * header.load(v * lanes, lanes)
                    for v, code in enumerate(loaded)
                ]
                step(columns, first + index, 0)
            right.value += self.block * self.panel_step
