"""Which solvers apply to a problem, and which is fastest."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opkiln import ops
from opkiln.backends.common import tuning
from opkiln.backends.common.solvers import IN_GRAPH
from opkiln.conv.calls import require_room, run
from opkiln.conv.execution import BackendChoice, execution, require_solver
from opkiln.conv.pieces import arrange
from opkiln.conv.problem import Direction, Problem
from opkiln.conv.samples import random_operand
from opkiln.graph import Value, current, dtypes
from opkiln.session.program import Program

_SECONDS = 0.2
"""For each solver."""
_ROUNDS = 3
_HOPELESS = 3
"""A solver this many times slower than the best is not timed again."""
_MAX_GRAPH_ELEMENTS = 1 << 27
"""A model holds whole float32 copies of its images, so a larger problem is not timed as part of one."""


@dataclass(frozen=True)
class SolverReport:
    name: str
    reason: str | None
    """Why it does not apply."""
    workspace: int | None
    """In bytes, besides operands and result."""

    @property
    def applies(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Timing:
    solver: str
    seconds: float
    workspace: int


def solvers(problem: Problem, *, backend: str = "cpu", threads: int = 0) -> list[SolverReport]:
    """Every solver of the back end. Nothing is compiled or run."""
    choice, conv = BackendChoice(backend, threads), arrange(problem).conv
    reports = []
    for name, solver in choice.open().solvers.items():
        reason = solver.obstacle(conv)
        workspace = None if reason else execution(problem, choice, name).workspace()
        reports.append(SolverReport(name, reason, workspace))
    return reports


def choose(problem: Problem, *, backend: str = "cpu", threads: int = 0) -> str:
    """The solver that a call gets if it names none: the winner of `find`, or else a guess."""
    return require_solver(problem, BackendChoice(backend, threads), None).name


def find(
    problem: Problem,
    operands: tuple[np.ndarray, np.ndarray] | None = None,
    *,
    out: np.ndarray | None = None,
    backend: str = "cpu",
    threads: int = 0,
) -> list[Timing]:
    """Times each solver that applies, and records the result for later calls and sessions. Fastest first."""
    choice, conv = BackendChoice(backend, threads), arrange(problem).conv
    tuning.record(choice.open().processor, {})  # a database that cannot be written should say so now
    workspaces = {
        x.name: x.workspace
        for x in solvers(problem, backend=backend, threads=threads)
        if x.workspace is not None
    }
    if operands is None:
        result_bytes = problem.result_bytes if out is None else 0
        require_room(problem.operand_bytes + result_bytes, "timing this convolution")
        first, second = map(random_operand, problem.operand_shapes, problem.operand_types, (0, 1))
        operands = first, second
    call = partial(run, problem, *operands, backend=backend, threads=threads)
    out = call(out=out)
    timings = {conv.key: _time_in_turns({name: partial(call, solver=name, out=out) for name in workspaces})}
    if problem.direction == Direction.FORWARD and 0 < operands[0].size + out.size <= _MAX_GRAPH_ELEMENTS:
        timings |= _time_in_a_graph(problem, choice, list(workspaces))
    tuning.record(choice.open().processor, timings)
    execution.cache_clear()
    found = [Timing(name, seconds, workspaces[name]) for name, seconds in timings[conv.key].items()]
    return sorted(found, key=lambda timing: timing.seconds)


def _time_in_a_graph(
    problem: Problem, choice: BackendChoice, names: list[str]
) -> dict[str, dict[str, float]]:
    """A model packs its filters once and keeps images channels-last, so another solver may win there."""
    conv = replace(arrange(problem).conv, layout=IN_GRAPH, stored_filters=True)
    image, filters = map(random_operand, (conv.image, conv.other), conv.types)
    if conv.types[0] == dtypes.int8:
        conv = replace(conv, types=(dtypes.int16, dtypes.int16))
    factor = ops.center if dtypes.is_integer(image.dtype) else ops.widen

    def lower(inputs: list[Value]) -> list[Value]:
        return [current().apply(conv.op, factor(inputs[0]), factor(ops.constant(filters)))]

    programs = {name: Program(choice.open(name), lower, [image.shape]) for name in names}
    return {conv.key: _time_in_turns({name: partial(program, [image]) for name, program in programs.items()})}


def _time_in_turns(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The best time of each. They take turns, so that a busy moment does not decide."""
    best = dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()  # compiles
    for _ in range(_ROUNDS):
        contenders = [name for name in calls if best[name] <= _HOPELESS * min(best.values())]
        for name in contenders:
            start = stop = time.perf_counter()
            deadline = start + _SECONDS / _ROUNDS
            while stop < deadline:
                calls[name]()
                start, stop = stop, time.perf_counter()
                best[name] = min(best[name], stop - start)
    return best
