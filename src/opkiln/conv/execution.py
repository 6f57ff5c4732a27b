"""Running a problem with one solver on one back end."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opkiln.backends.common import exactness
from opkiln.backends.common.plan import Backend
from opkiln.backends.common.solvers import Solver
from opkiln.backends.gpu.device import DeviceTensor
from opkiln.conv import lowering
from opkiln.conv.lowering import Recipe
from opkiln.conv.pieces import arrange, pieces, whole
from opkiln.conv.problem import Problem
from opkiln.errors import InputError, UnsupportedError
from opkiln.graph import Builder, TensorType
from opkiln.ops.views import inverse
from opkiln.ops.windows import Ints
from opkiln.session.inference import make_backend
from opkiln.session.options import SessionOptions
from opkiln.session.program import Program

_KEPT = 256
"""How many problems, and how many pieces of them, keep their plans."""


@dataclass(frozen=True)
class Machine:
    backend: str
    threads: int

    def open(self, solver: str | None = None) -> Backend:
        return _backend(self, solver)


@lru_cache
def _backend(machine: Machine, solver: str | None) -> Backend:
    return make_backend(machine.backend, SessionOptions(machine.threads).checked_copy(), solver)


@lru_cache(_KEPT)
def _program(backend: Backend, recipe: Recipe, shapes: tuple[Ints, ...]) -> Program:
    return Program(backend, recipe.lower, shapes)


def require_solver(problem: Problem, machine: Machine, name: str | None) -> Solver:
    backend, conv = machine.open(), arrange(problem).conv
    if name is None:
        return backend.choose_solver(conv)
    solver = backend.solvers.get(str(name).lower().replace("-", "_"))
    if solver is None:
        raise InputError(
            f"the {machine.backend} back end has no solver {name!r}; it has {', '.join(backend.solvers)}"
        )
    if obstacle := solver.obstacle(conv):
        raise UnsupportedError(f"the solver {solver.name} does not apply: {obstacle}")
    return solver


def exact_solver(problem: Problem, machine: Machine) -> Solver:
    return machine.open().choose_solver(replace(arrange(problem).conv, needs_exact=True))


class _Part(NamedTuple):
    """One call of a plan."""

    recipe: Recipe
    operands: tuple[np.ndarray, np.ndarray]
    lengths: Ints
    """Of the stretch of memory that each operand spans."""
    target: np.ndarray
    """With its axes in the order of memory."""
    places: list[range]
    """Where the target lies in the whole result."""


class Execution:
    def __init__(self, problem: Problem, machine: Machine, solver: str | None) -> None:
        self.problem, self.solver = problem, require_solver(problem, machine, solver)
        self._backend, self._arrangement = machine.open(self.solver.name), arrange(problem)
        self._scale_type = lowering.scale_type(problem.operand_types[0])

    @property
    def takes_gpu(self) -> bool:
        return self._backend.is_gpu

    def rounding_would_show(self, first: np.ndarray, second: np.ndarray) -> bool:
        if self.solver.is_exact:
            return False
        _, swapped, _, filter_order, _ = self._arrangement
        return exactness.are_designed((first if swapped else second).transpose(filter_order))

    def run(
        self, first: np.ndarray, second: np.ndarray, out: np.ndarray, scale: float, seed: int | None
    ) -> None:
        """With a seed, rounding is stochastic."""
        for part in self._parts(first, second, out, scale != 1):
            target = part.target
            room = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
            computed = self._call(
                part, map(lowering.memory_of, part.operands, part.lengths), room, scale, seed
            )
            if computed is not target:
                target[...] = computed

    def run_on_gpu(
        self, first: DeviceTensor, second: DeviceTensor, out: DeviceTensor, scale: float, seed: int | None
    ) -> None:
        """They are dense, so there is one piece, which starts where they do."""
        for part in self._dense_parts(scale != 1):
            operands = (second, first) if self._arrangement.swapped else (first, second)
            memory = (x.reshaped((length,)) for x, length in zip(operands, part.lengths, strict=True))
            computed = self._call(part, memory, out.reshaped(part.target.shape), scale, seed)
            if not computed.overlaps(out):
                out.assign(computed)

    def workspace(self) -> int:
        """The bytes that it needs besides dense operands and result."""
        needs = [0]
        for part in itertools.islice(self._dense_parts(scaled=True), 2):  # the second may have a wider halo
            target = part.target
            inputs = [
                TensorType(x.dtype, (length,)) for x, length in zip(part.operands, part.lengths, strict=True)
            ]
            inputs += [TensorType(self._scale_type, ()), TensorType(target.dtype, target.shape)]
            with Builder() as builder:
                graph = builder.finish(part.recipe.lower(list(map(builder.parameter, inputs))))
            needs.append(self._backend.workspace(graph) + (0 if target.flags.c_contiguous else target.nbytes))
        return max(needs)

    def _call(self, part: _Part, memory: Iterable[Any], out: Any, scale: float, seed: int | None) -> Any:
        keys = () if seed is None else lowering.random_keys(seed, part.places)
        arguments = [*memory, np.array(scale, self._scale_type), *keys, out]
        return _program(self._backend, part.recipe, tuple(x.shape for x in arguments))(arguments)[0]

    def _dense_parts(self, scaled: bool) -> Iterator[_Part]:
        problem = self.problem
        shapes, types = (
            (*problem.operand_shapes, problem.result_shape),
            (*problem.operand_types, problem.out_dtype),
        )
        first, second, out = map(_outline, shapes, types)
        return self._parts(first, second, out, scaled)

    def _parts(self, first: np.ndarray, second: np.ndarray, out: np.ndarray, scaled: bool) -> Iterator[_Part]:
        if out.size == 0:
            return
        conv, swapped, *orders = self._arrangement
        image, other, result = map(
            np.ndarray.transpose, (second, first, out) if swapped else (first, second, out), orders
        )
        round_to = self.problem.round_to[:: -1 if swapped else 1]
        for piece in pieces(conv) if self.solver.copies_image or not _is_packed(out) else [whole(conv)]:
            operands, target = (image[piece.image], other), result[piece.result]
            views, lengths = zip(
                *(lowering.view_of(x.shape, x.strides, x.itemsize) for x in operands), strict=True
            )
            order = lowering.descending_strides(target)
            places = [
                range(n)[part or slice(None)] for n, part in itertools.zip_longest(result.shape, piece.result)
            ]
            recipe = Recipe(piece.op, views, round_to, inverse(order), scaled)
            yield _Part(recipe, operands, lengths, target.transpose(order), places)


execution = lru_cache(_KEPT)(Execution)


def forget() -> None:
    """Drops all plans and workspace, so that later calls see a new target or tuning database."""
    for kept in (execution, _program, _backend):
        kept.cache_clear()


def _is_packed(x: np.ndarray) -> bool:
    """Whether it is dense in some order of its axes."""
    return x.transpose(lowering.descending_strides(x)).flags.c_contiguous


class _Outline(np.ndarray):
    """An array with the strides of a dense one but none of its memory. Not even a debugger may read it."""

    def __repr__(self) -> str:
        return f"<outline {self.dtype}{list(self.shape)}>"

    __str__ = __repr__


def _outline(shape: Ints, dtype: np.dtype) -> np.ndarray:
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return lowering.restrided(np.empty(1, dtype), shape, strides).view(_Outline)
