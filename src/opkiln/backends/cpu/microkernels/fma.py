"""Multiply-add of 32- and 64-bit types, which every target has."""

from dataclasses import dataclass

from opkiln.backends.cpu.codegen.values import Reg
from opkiln.backends.cpu.microkernels.base import Microkernel, Request
from opkiln.backends.cpu.microkernels.register_tile import RegisterTile
from opkiln.backends.cpu.target import Target


@dataclass(frozen=True)
class Fma(RegisterTile):
    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        return left.fma(right, total)


def offer(target: Target, request: Request) -> Microkernel | None:
    applies = request.left_type == request.right_type and request.left_type.itemsize >= 4
    return Fma.fitted(target, request) if applies else None
