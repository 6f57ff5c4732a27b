"""Multiply-add of 32- and 64-bit types, which every target has."""

from dataclasses import dataclass

from opkiln.backends.cpu.codegen.values import Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, ProductSpec
from opkiln.backends.cpu.microkernels.register_tile import RegisterTile
from opkiln.backends.cpu.target import Target


@dataclass(frozen=True)
class Fma(RegisterTile):
    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        return left.fma(right, total)


def offer(target: Target, spec: ProductSpec) -> Microkernel | None:
    applies = spec.left_type == spec.right_type and spec.left_type.itemsize >= 4
    return Fma.fitted(target, spec) if applies else None
