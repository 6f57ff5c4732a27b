"""One case, run on made-up operands: timed, then verified."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opkiln import conv
from opkiln.conv import memory
from opkiln.conv.driver.cases import Case
from opkiln.conv.driver.verification import mean_depth, verify
from opkiln.conv.execution import Machine, execution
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


class Status(enum.StrEnum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str | None = None
    solver: str | None = None
    seconds: float | None = None
    error: float | None = None
    positions: int = 0
    """How many elements of the result were compared."""
    timings: tuple[conv.Timing, ...] = ()
    """Of a search."""


def admit(case: Case) -> None:
    """Raises if the case does not fit in memory, or asks for a solver that does not apply."""
    problem = case.problem
    tensors = problem.operand_bytes + problem.result_bytes
    memory.require(tensors)
    workspaces = [execution(problem, Machine(case.backend, case.threads), case.solver).workspace()]
    if case.search:
        workspaces += [report.workspace or 0 for report in solvers_of(case)]
    memory.require(tensors + max(workspaces))


def solvers_of(case: Case) -> list[conv.SolverReport]:
    return conv.solvers(case.problem, backend=case.backend, threads=case.threads)


def solver_of(case: Case) -> str:
    return case.solver or conv.choose(case.problem, backend=case.backend, threads=case.threads)


def attempt(case: Case) -> Outcome:
    try:
        admit(case)
        return _run(case)
    except (ResourceError, UnsupportedError) as error:
        return Outcome(Status.REFUSED, str(error))
    except MemoryError:
        return Outcome(Status.REFUSED, "out of memory")


def scale_of(problem: Problem) -> float:
    """A power of two that brings sums near unit variance, so that they neither saturate nor vanish."""
    if problem.out_dtype == dtypes.int32:
        return 1.0
    variance = (256**2 / 12) ** 2 if problem.operand_types[0] == dtypes.int8 else 1
    return 2.0 ** -round(math.log2(mean_depth(problem) * variance) / 2)


def _run(case: Case) -> Outcome:
    problem, (*orders, result_order) = case.problem, case.orders
    first, second = (
        _unpermuted(random_operand(_permuted(shape, order), dtype, 2 * case.seed + index), order)
        for index, (shape, dtype, order) in enumerate(
            zip(problem.operand_shapes, problem.operand_types, orders, strict=True)
        )
    )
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
        return Outcome(Status.UNVERIFIED, None, solver, seconds, timings=tuple(timings))
    verdict = verify(
        problem, (first, second), out, scale=scale, rounding=case.rounding, solver=solver, seed=case.seed
    )
    status = Status.FAILED if verdict.failure else Status.VERIFIED
    return Outcome(status, verdict.failure, solver, seconds, verdict.error, verdict.positions, tuple(timings))


def _best_time(call: Callable[[], None], case: Case) -> float:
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
