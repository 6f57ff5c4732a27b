"""float32 rows times float16 or bfloat16 weights."""

from dataclasses import dataclass, replace

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.cpu.codegen.emitter import Emitter
from opkiln.backends.cpu.codegen.values import Pointer, Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, ProductSpec
from opkiln.backends.cpu.microkernels.widening import Widening
from opkiln.backends.cpu.target import Target
from opkiln.graph import DType
from opkiln.graph.dtypes import bfloat16, float16, float32


@dataclass(frozen=True)
class HalfWeights(Widening):
    right_type: DType = float16

    @property
    def panel_pitch(self) -> int:
        return self.width * self.right_type.itemsize

    def panel_row(self, k: Emitter, address: Reg) -> list[Reg]:
        row = Pointer(address, self.right_type)
        return [convert.widen(row.load(v * self.lanes, self.lanes), k.target) for v in range(self.vectors)]


def offer(target: Target, spec: ProductSpec) -> Microkernel | None:
    widens_quickly = spec.right_type == bfloat16 or (spec.right_type == float16 and target.converts_float16)
    if spec.left_type != float32 or not widens_quickly:
        return None
    return replace(HalfWeights.fitted(target, spec), right_type=spec.right_type)
