"""x86's `vpdpbusd`: each lane sums four products of an unsigned and a signed byte, exactly."""

from dataclasses import dataclass

from opkiln.backends.cpu.codegen.values import Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, ProductSpec
from opkiln.backends.cpu.microkernels.register_tile import RegisterTile
from opkiln.backends.cpu.target import Target
from opkiln.graph.dtypes import int8, uint8


@dataclass(frozen=True)
class Vnni(RegisterTile):
    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        name = f"x86.avx512.vpdpbusd.{total.bits}"  # LLVM picks the AVX encoding where that is all there is
        return total.instruction(name, total, left.bits_as(int8), right.bits_as(int8))


def is_available(target: Target) -> bool:
    return ("avx512vnni" if target.vector_bytes == 64 else "avxvnni") in target.features


def offer(target: Target, spec: ProductSpec) -> Microkernel | None:
    applies = is_available(target) and (spec.left_type, spec.right_type) == (uint8, int8)
    return Vnni.fitted(target, spec) if applies else None
