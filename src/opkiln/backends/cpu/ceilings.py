"""What this machine can do at best, measured, so that a profile can say how near each kernel comes."""

import ctypes
import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from opkiln.backends.cpu.codegen.compiler import address_of
from opkiln.backends.cpu.codegen.emitter import Emitter, Routine
from opkiln.backends.cpu.codegen.values import Pointer
from opkiln.backends.cpu.target import host_target
from opkiln.graph.dtypes import float32, int64

_CHAINS = 12
"""Independent sums: more than two FMA units can have in flight."""
_PASSES = 1 << 22
_MEMORY_BYTES = 256 << 20
"""Well beyond the caches."""
_STREAMS = 4


@dataclass(frozen=True)
class Ceilings:
    flops: float
    """float32 operations a second, with nothing loaded."""
    bytes: float
    """Read from main memory in a second. A kernel whose data is in cache can exceed it."""


@dataclass(frozen=True)
class _MultiplyAdds(Routine):
    """(address, count): multiply-adds on `_STREAMS` runs of `count` vectors, or with no address, on none."""

    reads: bool

    def parameter_count(self) -> int:
        return 2

    def define(self, k: Emitter) -> None:
        (address, count), lanes = k.parameters, k.target.lanes(float32)
        one = count.min(1).to(float32).splat(lanes)  # which the compiler cannot know
        sums = [k.variable(one * chain) for chain in range(_STREAMS if self.reads else _CHAINS)]
        for index in k.range(count):
            for chain, total in enumerate(sums):
                term = (
                    Pointer(address, float32).load((chain * count + index) * lanes, lanes)
                    if self.reads
                    else one
                )
                total.value = term.fma(one, total.value)
        k.result = sum((total.value for total in sums), one).fold(operator.add).to(int64)


def measure_ceilings(threads: int) -> Ceilings:
    target = host_target()
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    compute, read = (call(address_of(_MultiplyAdds(reads), target)) for reads in (False, True))
    parts = np.ones((threads, _MEMORY_BYTES // 4 // threads), np.float32)
    vectors = parts[0].nbytes // target.vector_bytes // _STREAMS
    with ThreadPoolExecutor(threads) as pool:

        def best_seconds(work: Callable[[np.ndarray], int]) -> float:
            times = []
            for _ in range(5):
                start = time.perf_counter()
                list(pool.map(work, parts))
                times.append(time.perf_counter() - start)
            return min(times)

        operations = threads * _PASSES * _CHAINS * 2 * target.lanes(float32)
        return Ceilings(
            operations / best_seconds(lambda _: compute(0, _PASSES)),
            parts.nbytes / best_seconds(lambda part: read(part.ctypes.data, vectors)),
        )
