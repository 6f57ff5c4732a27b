"""One case, run on made-up operands: timed, then verified."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opkiln import conv
from opkiln.conv import memory
from opkiln.conv.driver.cases import ConvCase
from opkiln.conv.driver.verification import mean_depth, verify
from opkiln.conv.execution import BackendChoice, execution
from opkiln.conv.problem import Problem
from opkiln.conv.samples import random_operand
from opkiln.errors import ResourceError, UnsupportedError
from opkiln.graph import DType, dtypes
from opkiln.ops.windows import Ints

ITERATIONS = 10
SECONDS = 2.0
"""No further iteration starts after this, unless their number is given."""
LONG_FLOPS = 5e11
"""Beside a call this long, compiling and cold caches are lost in the noise."""


class TrialStatus(enum.StrEnum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    status: TrialStatus
    reason: str | None = None
    solver: str | None = None
    seconds: float | None = None
    error: float | None = None
    positions: int = 0
    """How many elements of the result were compared."""
    timings: tuple[conv.Timing, ...] = ()
    """Of a search."""


def admit(case: ConvCase) -> None:
    """Raises if the case does not fit in memory, or asks for a solver that does not apply."""
    problem = case.problem
    tensors = problem.operand_bytes + problem.result_bytes
    memory.require(tensors)
    workspaces = [execution(problem, BackendChoice(case.backend, case.threads), case.solver).workspace()]
    if case.search:
        workspaces += [report.workspace or 0 for report in solvers_of(case)]
    memory.require(tensors + max(workspaces))


def solvers_of(case: ConvCase) -> list[conv.SolverReport]:
    return conv.solvers(case.problem, backend=case.backend, threads=case.threads)


def solver_of(case: ConvCase) -> str:
    return case.solver or conv.choose(case.problem, backend=case.backend, threads=case.threads)


def attempt(case: ConvCase) -> Outcome:
    try:
        admit(case)
        return _run(case)
    except (ResourceError, UnsupportedError) as error:
        return Outcome(TrialStatus.REFUSED, str(error))
    except MemoryError:
        return Outcome(TrialStatus.REFUSED, "out of memory")


def scale_of(problem: Problem) -> float:
    """A power of two that brings sums near unit variance, so that they neither saturate nor vanish."""
    if problem.out_dtype == dtypes.int32:
        return 1.0
    int8_variance = 256**2 / 12
    variance = int8_variance**2 if problem.operand_types[0] == dtypes.int8 else 1
    return 2.0 ** -round(math.log2(mean_depth(problem) * variance) / 2)


def _run(case: ConvCase) -> Outcome:
    problem = case.problem
    first, second = _operand(case, 0), _operand(case, 1)
    result_order = case.orders[2]
    stored = np.empty(_permuted(problem.result_shape, result_order), problem.out_dtype)
    out = _unpermuted(stored, result_order)
    timings = []
    if case.search:
        timings = conv.find(problem, (first, second), out=out, backend=case.backend, threads=case.threads)
    solver = timings[0].solver if timings and not case.solver else solver_of(case)
    scale = scale_of(problem)

    def call() -> None:
        conv.run(
            problem,
            first,
            second,
            scale=scale,
            rounding=case.rounding,
            seed=case.seed,
            solver=solver,
            backend=case.backend,
            threads=case.threads,
            out=out,
        )

    stored.view(f"u{stored.itemsize}").fill(_unwritten(stored.dtype))
    seconds = _best_time(call, case)
    if not case.verify:
        return Outcome(TrialStatus.UNVERIFIED, None, solver, seconds, timings=tuple(timings))
    verdict = verify(
        problem, (first, second), out, scale=scale, rounding=case.rounding, solver=solver, seed=case.seed
    )
    status = TrialStatus.FAILED if verdict.failure else TrialStatus.VERIFIED
    return Outcome(status, verdict.failure, solver, seconds, verdict.error, verdict.positions, tuple(timings))


def _operand(case: ConvCase, index: int) -> np.ndarray:
    """Random, with the problem's shape, and stored in the case's layout."""
    shape, dtype = case.problem.operand_shapes[index], case.problem.operand_types[index]
    order = case.orders[index]
    stored = random_operand(_permuted(shape, order), dtype, seed=2 * case.seed + index)
    return _unpermuted(stored, order)


def _best_time(call: Callable[[], None], case: ConvCase) -> float:
    is_long = case.problem.flops >= LONG_FLOPS
    if not is_long:
        call()
    times: list[float] = []
    for _ in range(case.iterations or (1 if is_long else ITERATIONS)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if case.iterations is None and sum(times) >= SECONDS:
            break
    return min(times)


def _unwritten(dtype: DType) -> int:
    """The bits of NaN, so that an element which the kernel misses fails wherever it is."""
    marker = np.nan if dtypes.is_float(dtype) else dtypes.finite_range(dtype)[0]
    return int(np.array(marker).astype(dtype).view(f"u{dtype.itemsize}"))


def _permuted(shape: Ints, order: Ints) -> Ints:
    return tuple(shape[axis] for axis in order)


def _unpermuted(stored: np.ndarray, order: Ints) -> np.ndarray:
    return stored.transpose(np.argsort(order))
