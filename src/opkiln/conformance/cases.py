"""A test case, whatever file it came from, and the result of running it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from opkiln.conformance.nnapi_recipe import NnapiRecipe

ANYTHING = ...
"""The expected value of an output that must be computed, but is not compared."""


@dataclass(frozen=True)
class Tolerance:
    """How far a value may be from the expected one."""

    absolute: float
    relative: float
    additive: bool = True
    """Whether the two allowances add up. Otherwise the larger one counts."""
    least_relative: Mapping[str, float] = field(default_factory=dict)
    """A floor under `relative` for coarse types, by their names."""
    steps: Mapping[str, int] = field(default_factory=dict)
    """How far quantized integers may be off, by the name of their type. Other integers must be equal."""

    def allowance(self, dtype: np.dtype, magnitudes: np.ndarray) -> np.ndarray:
        scaled = max(self.relative, self.least_relative.get(dtype.name, 0)) * magnitudes
        if self.additive:
            return self.absolute + scaled
        return np.maximum(self.absolute, scaled)


@dataclass(frozen=True)
class Draws:
    """Stands for an expected output that is random: each row holds classes drawn from a row of logits."""

    like: np.ndarray
    """An array of the expected type and shape."""
    logits: np.ndarray
    distance: float
    """How far each class's share of a row may be from its probability."""


@dataclass(frozen=True)
class DataSet:
    """One call of a model. Values are arrays, lists (sequences), dicts (maps) or None, by name."""

    feeds: dict[str, Any]
    expected: dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A model and its calls. It is plain data, because it travels to a worker process."""

    name: str
    model: bytes | Path | NnapiRecipe
    data_sets: list[DataSet]
    tolerance: Tolerance
    must_fail: bool = False
    """Whether the right outcome is an error, in loading or in running."""
    complete: "Callable[[Case], Case] | None" = None
    """Works out the expected values in the worker, where that is slow or may crash. It must pickle."""

    @property
    def is_tflite(self) -> bool:
        return isinstance(self.model, Path) and self.model.suffix == ".tflite"


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNSUPPORTED = "unsupported"
    CRASH = "crash"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"


class Mismatch(NamedTuple):
    """One wrong element of a tensor. The values are text, which keeps every type's own digits."""

    place: tuple[int, ...]
    expected: str
    actual: str


class Difference(str):
    """How two values differ, in words. It also carries their first wrong elements, for reports."""

    mismatches: tuple[Mismatch, ...]

    def __new__(cls, words: str, mismatches: tuple[Mismatch, ...] = ()) -> Self:
        difference = super().__new__(cls, words)
        difference.mismatches = mismatches
        return difference


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    reason: str = ""
    seconds: float = 0.0

    @property
    def is_failure(self) -> bool:
        return self.status not in (Status.PASS, Status.SKIPPED)

    @property
    def mismatches(self) -> tuple[Mismatch, ...]:
        """The first wrong elements, if the reason is that values differ."""
        return self.reason.mismatches if isinstance(self.reason, Difference) else ()


def name_pattern(glob: str) -> re.Pattern[str]:
    """Matches whole case names. Only `*` and `?` are wild, so that a name with brackets matches itself."""
    return re.compile(re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") + r"\Z", re.DOTALL)
