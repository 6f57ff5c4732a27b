"""Compares a result with the expected one.

Structure, shape, type and plain integers must be equal, and NaN and infinities must be in the same places.
Only floats and quantized integers have a tolerance.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opkiln.conformance.cases import ANYTHING, Difference, Draws, Mismatch, Tolerance
from opkiln.graph import dtypes

MOST_MISMATCHES = 8


def difference(actual: Any, expected: Any, tolerance: Tolerance) -> str | None:
    """The first way in which two values differ, in words. None if they agree."""
    if expected is ANYTHING:
        return None
    if _kind(actual) != _kind(expected):
        return f"got {_kind(actual)}, expected {_kind(expected)}"
    if expected is None:
        return None
    if isinstance(expected, Draws):
        return _draws_difference(_as_tensor(actual), expected)
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return f"got a sequence of {len(actual)}, expected one of {len(expected)}"
        return first_difference(
            ((f"member {index}", actual[index], member) for index, member in enumerate(expected)), tolerance
        )
    if isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return f"got the keys {list(actual)}, expected {list(expected)}"
        return first_difference(
            ((f"key {key!r}", _retyped(actual[key], value), value) for key, value in expected.items()),
            tolerance,
        )
    return _tensor_difference(_as_tensor(actual), _as_tensor(expected), tolerance)


def first_difference(pairs: Iterable[tuple[str, Any, Any]], tolerance: Tolerance) -> str | None:
    """The same for several values, each given as its label, the actual value and the expected one."""
    for label, actual, expected in pairs:
        if found := difference(actual, expected, tolerance):
            return _labelled(label, found)
    return None


def _labelled(label: str, found: str) -> Difference:
    return Difference(f"{label}: {found}", found.mismatches if isinstance(found, Difference) else ())


def _kind(value: Any) -> str:
    if value is None:
        return "no value"
    if isinstance(value, list):
        return "a sequence"
    return "a map" if isinstance(value, dict) else "a tensor"


def _retyped(actual: Any, expected: Any) -> Any:
    """Gives a Python float the expected type. Runtimes put those in maps, for float32 and float64 alike."""
    dtype = np.asarray(expected).dtype
    return np.asarray(actual, dtype) if type(actual) is float and dtypes.is_float(dtype) else actual


def _as_tensor(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(dtypes.string) if array.dtype.kind in "UT" else array


def _type_difference(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.dtype != expected.dtype:
        return f"got type {dtypes.name(actual.dtype)}, expected {dtypes.name(expected.dtype)}"
    if actual.shape != expected.shape:
        return f"got shape {list(actual.shape)}, expected {list(expected.shape)}"
    return None


def _draws_difference(actual: np.ndarray, expected: Draws) -> str | None:
    if found := _type_difference(actual, expected.like):
        return found
    logits = expected.logits.astype(np.float64)
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    draws = actual[..., None] == np.arange(logits.shape[1])
    known = draws.any(-1)
    if not known.all():
        return f"drew {actual[~known][0]}, which is not a class"
    found = _tensor_difference(draws.mean(1), probabilities, Tolerance(expected.distance, 0))
    return _labelled("shares of the classes", found) if found else None


def _tensor_difference(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> str | None:
    if found := _type_difference(actual, expected):
        return found
    if dtypes.is_float(expected.dtype) or expected.dtype.kind == "c":
        wrong = ~_close(actual, expected, tolerance)
    elif steps := tolerance.steps.get(expected.dtype.name):
        wrong = np.asarray(np.abs(actual.astype(np.int64) - expected) > steps)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return None
    places = (np.unravel_index(flat, wrong.shape) for flat in np.flatnonzero(wrong)[:MOST_MISMATCHES])
    mismatches = tuple(
        Mismatch(tuple(map(int, place)), str(expected[place]), str(actual[place])) for place in places
    )
    first = mismatches[0]
    return Difference(
        f"{np.count_nonzero(wrong)} of {wrong.size} values differ; "
        f"at {list(first.place)} got {first.actual}, expected {first.expected}",
        mismatches,
    )


def _close(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(wide), expected.astype(wide)
        near = np.abs(got - wanted) <= tolerance.allowance(expected.dtype, np.abs(wanted))
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(np.isfinite(wanted), near, same)
