"""Words that threads share, and ways to wait for them."""

from dataclasses import dataclass

from llvmlite import ir

from opkiln.backends.cpu.codegen.emitter import WORD, Emitter, Index
from opkiln.backends.cpu.codegen.values import I32, Pointer, Reg, call
from opkiln.graph import dtypes
from opkiln.system import clocks


@dataclass
class Atomic:
    k: Emitter
    place: Pointer

    def load(self) -> Reg:
        return self._word(self.k.builder.load_atomic(self.place.at(), "seq_cst", 8, typ=WORD))

    def store(self, value: Index) -> None:
        self.k.builder.store_atomic(self.k.index(value).ir, self._typed(), "release", 8)

    def add(self, amount: Index) -> Reg:
        """Returns the value before."""
        return self._word(self.k.builder.atomic_rmw("add", self._typed(), self.k.index(amount).ir, "seq_cst"))

    def replace(self, expected: Index, new: Index) -> Reg:
        """Compare and swap; whether it did."""
        builder, k = self.k.builder, self.k
        outcome = builder.cmpxchg(self._typed(), k.index(expected).ir, k.index(new).ir, "seq_cst", "seq_cst")
        return Reg(builder, builder.extract_value(outcome, 1), dtypes.bool_)

    def _typed(self) -> ir.Value:
        return self.k.builder.inttoptr(self.place.address.ir, WORD.as_pointer())

    def _word(self, value: ir.Value) -> Reg:
        return Reg(self.k.builder, value, dtypes.int64)


def pause(k: Emitter) -> None:
    """Tell the core that this is a spin loop."""
    if k.target.is_x86:
        call(k.builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(k.builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))


def nanoseconds(k: Emitter) -> Reg:
    now = k.local(dtypes.int64, 2)
    k.call(clocks.READ_CLOCK, clocks.MONOTONIC, now)
    return now[0] * 1_000_000_000 + now[1]
