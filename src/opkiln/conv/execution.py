"""Running a problem with one solver on one back end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opkiln.backends.plan import Backend
from opkiln.backends.solvers import Solver
from opkiln.conv import lowering
from opkiln.conv.lowering import Recipe
from opkiln.conv.pieces import Piece, arrange, pieces, whole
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


class Execution:
    def __init__(self, problem: Problem, machine: Machine, solver: str | None) -> None:
        self.problem, self.solver = problem, require_solver(problem, machine, solver)
        self._backend, self._arrangement = machine.open(self.solver.name), arrange(problem)

    def run(
        self, first: np.ndarray, second: np.ndarray, out: np.ndarray, scale: float, seed: int | None
    ) -> None:
        """With a seed, rounding is stochastic."""
        if out.size == 0:
            return
        image, other, result = self._in_graph_order(first, second, out)
        factor = np.array(scale, lowering.scale_type(image.dtype))
        for piece in self._pieces(scattered=not _is_packed(result)):
            operands, target = (image[piece.image], other), result[piece.result]
            recipe, lengths = self._recipe(piece, operands, target, scale != 1)
            places = [
                range(n)[part]
                for n, part in zip(result.shape, (*piece.result, *[slice(None)] * out.ndim), strict=False)
            ]
            target = target.transpose(inverse(recipe.result_order))
            arguments = [
                *map(lowering.memory_of, operands, lengths),
                factor,
                *(() if seed is None else lowering.random_keys(seed, places)),
                target if target.flags.c_contiguous else np.empty(target.shape, target.dtype),
            ]
            (computed,) = _program(self._backend, recipe, tuple(x.shape for x in arguments))(arguments)
            if computed is not target:
                target[...] = computed

    def workspace(self) -> int:
        """The bytes that it needs besides dense operands and result."""
        problem = self.problem
        if problem.result_bytes == 0:
            return 0
        shapes, types = (
            (*problem.operand_shapes, problem.result_shape),
            (*problem.operand_types, problem.out_dtype),
        )
        image, other, result = self._in_graph_order(*map(_outline, shapes, types))
        largest = 0
        # The second piece may have a wider halo than the first.
        for piece, _ in zip(self._pieces(scattered=False), range(2), strict=False):
            operands, target = (image[piece.image], other), result[piece.result]
            recipe, lengths = self._recipe(piece, operands, target, scaled=True)
            target = target.transpose(inverse(recipe.result_order))
            inputs = [TensorType(x.dtype, (length,)) for x, length in zip(operands, lengths, strict=True)]
            inputs += [
                TensorType(lowering.scale_type(image.dtype), ()),
                TensorType(target.dtype, target.shape),
            ]
            with Builder() as builder:
                graph = builder.finish(recipe.lower(list(map(builder.parameter, inputs))))
            staging = 0 if target.flags.c_contiguous else target.nbytes
            largest = max(largest, self._backend.workspace(graph) + staging)
        return largest

    def _in_graph_order(self, first: np.ndarray, second: np.ndarray, out: np.ndarray) -> Iterator[np.ndarray]:
        _, swapped, *orders = self._arrangement
        return map(np.ndarray.transpose, (second, first, out) if swapped else (first, second, out), orders)

    def _pieces(self, scattered: bool) -> Iterator[Piece]:
        conv = self._arrangement.conv
        return pieces(conv) if scattered or self.solver.copies_image else iter([whole(conv)])

    def _recipe(
        self, piece: Piece, operands: tuple[np.ndarray, ...], target: np.ndarray, scaled: bool
    ) -> tuple[Recipe, Ints]:
        views, lengths = zip(
            *(lowering.view_of(x.shape, x.strides, x.itemsize) for x in operands), strict=True
        )
        round_to = self.problem.round_to[:: -1 if self._arrangement.swapped else 1]
        return Recipe(
            piece.op, views, round_to, inverse(lowering.descending_strides(target)), scaled
        ), lengths


execution = lru_cache(_KEPT)(Execution)


def forget() -> None:
    """Drops all plans and workspace, so that later calls see a new target or tuning database."""
    for kept in (execution, _program, _backend):
        kept.cache_clear()


def _is_packed(x: np.ndarray) -> bool:
    """Whether it is dense in some order of its axes."""
    return x.transpose(lowering.descending_strides(x)).flags.c_contiguous


def _outline(shape: Ints, dtype: np.dtype) -> np.ndarray:
    """An array with the strides of a dense one but none of its memory. It must never be read."""
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return lowering.restrided(np.empty(1, dtype), shape, strides)
