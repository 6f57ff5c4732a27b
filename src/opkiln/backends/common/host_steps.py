"""Host steps: the nodes of a compiled plan that run in NumPy. The CPU and the GPU call them alike.

A step is plain data. Where it depends on a dim, it holds a `Size`, and each call supplies the numbers.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkiln.errors import GuardFailed
from opkiln.host import registry
from opkiln.host.checked import run_checked
from opkiln.host.kinds import kind_of
from opkiln.records import record

Body = Callable[[Sequence[Any]], list[Any]]


@record
@dataclass(frozen=True)
class Size:
    index: int
    """Into the numbers that a call supplies."""


@record
class ResultType(NamedTuple):
    dtype: np.dtype
    shape: tuple[int | Size | None, ...]
    """None for a length that only running the step shows."""


@record
@dataclass(frozen=True, eq=False)
class HostStep:
    operator: str
    """The name of a host operator, or "module:Class" for a primitive that has no kernel for its types."""
    attributes: Mapping[str, Any]
    results: tuple[ResultType, ...]
    finds_sizes: bool
    """Whether the plan learns its results' shapes from it."""
    source: str | None
    """The model's node to blame for errors."""

    @property
    def is_primitive(self) -> bool:
        return ":" in self.operator


class HostCaller:
    """A step that is ready to run. `bodies` are those of a branch or a loop."""

    def __init__(self, step: HostStep, bodies: Sequence[Body]) -> None:
        self._step = step
        if step.is_primitive:
            self._primitive = _primitive_named(step.operator)
        else:
            attributes = {**step.attributes, "bodies": bodies} if bodies else step.attributes
            self._operator = registry.prepare(step.operator, attributes)

    def __call__(self, inputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        step = self._step
        types = [
            (dtype, () if step.finds_sizes else _with_numbers(shape, sizes)) for dtype, shape in step.results
        ]
        return run_checked(lambda: self._compute(inputs, sizes), types, step.source)

    def _compute(self, inputs: Sequence[Any], sizes: Sequence[int]) -> Any:
        step = self._step
        if step.is_primitive:
            attributes = {name: _with_numbers(value, sizes) for name, value in step.attributes.items()}
            return self._primitive(**attributes).reference(*inputs)
        results = self._operator(*inputs)
        if step.finds_sizes and list(map(kind_of, results)) != [
            (x.dtype, len(x.shape)) for x in step.results
        ]:
            raise GuardFailed
        return results


def _with_numbers(value: Any, sizes: Sequence[int]) -> Any:
    if isinstance(value, Size):
        return sizes[value.index]
    return tuple(_with_numbers(item, sizes) for item in value) if type(value) is tuple else value


def _primitive_named(name: str) -> type:
    module, _, kind = name.partition(":")
    return getattr(importlib.import_module(module), kind)
