"""Comparing a result with the float64 reference: at which positions, and to what tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from opkiln.conv.driver.reference import grouped, sums_at, take
from opkiln.conv.problem import Direction, Problem
from opkiln.graph import DType, dtypes

MOST_POSITIONS = 1 << 20
MOST_TERMS = 1 << 31
MOST_READS = 1 << 26
LEAST_ALONG_AN_AXIS = 3
"""The two ends, and a position between."""

_ROUNDOFF = 2.0**-24
_SUMMATION = 16 * _ROUNDOFF
"""The error allowed relative to the sum of |terms|. With random signs, about half a roundoff is usual."""
_WINOGRAD = 4e-6
"""Relative to the largest result, since the transforms spread the error of large values over a tile."""


@dataclass(frozen=True)
class Verdict:
    error: float
    """Relative L2, over the positions that were compared."""
    positions: int
    failure: str | None


def mean_depth(problem: Problem) -> float:
    """How many terms an element of the result sums."""
    return max(1, problem.flops / 2 / math.prod(problem.result_shape))


def verify(
    problem: Problem,
    operands: Sequence[np.ndarray],
    result: np.ndarray,
    *,
    scale: float = 1.0,
    rounding: str = "nearest",
    solver: str | None = None,
    seed: int = 0,
) -> Verdict:
    is_filter = problem.direction == Direction.BACKWARD_WEIGHTS
    view = grouped(problem, result, is_filter)
    grid = sample(view.shape, mean_depth(problem), is_filter, seed)
    sums, magnitudes = sums_at(problem, operands, grid)
    if problem.operand_types[0] == dtypes.int8:
        sums = sums.astype(np.int64).astype(np.int32).astype(np.float64)  # the sums wrap around
    expected = np.clip(sums * scale, *dtypes.finite_range(result.dtype))
    slack = _summation_error(problem, sums, magnitudes, scale, solver) * abs(scale)
    steps = 1.0 if rounding == "stochastic" else 0.5
    tolerance = slack + steps * _spacing(np.abs(expected) + slack, result.dtype)

    actual = take(view, grid).astype(np.float64)
    distance = np.abs(actual - expected)
    error = math.sqrt(np.square(distance).sum() / (np.square(expected).sum() or 1))
    wrong = distance > tolerance
    extremes = _extremes(result)
    failure = None
    if not np.isfinite(extremes).all():
        failure = "the result holds NaN or infinity"
    elif not extremes.any() and expected.any():
        failure = "the result is all zero"
    elif wrong.any():
        worst = np.unravel_index(np.argmax(distance - tolerance), wrong.shape)
        place = _ungrouped(problem, view.shape, [int(axis[i]) for axis, i in zip(grid, worst, strict=True)])
        failure = (
            f"{wrong.sum():,} of {wrong.size:,} positions are wrong: {place} is {actual[worst]:.9g}, "
            f"not {expected[worst]:.9g} within {tolerance[worst]:.2g}"
        )
    return Verdict(error, wrong.size, failure)


def sample(shape: Sequence[int], depth: float, is_filter: bool, seed: int) -> list[np.ndarray]:
    """Positions along each axis of a `grouped` result: all if that is affordable, and always both ends."""
    counts = list(shape)

    def is_affordable() -> bool:
        positions = math.prod(counts)
        # An operand's element is read once for all the channels that it feeds.
        reuse = min(counts[1:3]) if is_filter else counts[2]
        return positions <= MOST_POSITIONS and positions * depth <= min(MOST_TERMS, MOST_READS * reuse)

    while not is_affordable() and max(counts) > LEAST_ALONG_AN_AXIS:
        longest = counts.index(max(counts))
        counts[longest] = max(counts[longest] * 3 // 4, LEAST_ALONG_AN_AXIS)
    rng = np.random.default_rng(seed)
    grid = []
    for size, count in zip(shape, counts, strict=True):
        if count == size:
            grid.append(np.arange(size))
        else:
            inner = 1 + np.sort(rng.choice(size - 2, count - 2, replace=False))
            grid.append(np.concatenate([[0], inner, [size - 1]]))
    return grid


def _summation_error(
    problem: Problem, sums: np.ndarray, magnitudes: np.ndarray, scale: float, solver: str | None
) -> np.ndarray:
    if problem.operand_types[0] == dtypes.int8:
        is_exact = problem.out_dtype == dtypes.int32 and scale == 1
        return np.abs(sums) * (0 if is_exact else 2 * _ROUNDOFF)
    # Where terms do not cancel, each addition errs by a roundoff of the total, and these add up at random.
    error = _SUMMATION * magnitudes + _ROUNDOFF * math.sqrt(mean_depth(problem)) * np.abs(sums)
    return error + _WINOGRAD * np.abs(sums).max() if solver == "winograd" else error


def _spacing(magnitudes: np.ndarray, dtype: DType) -> np.ndarray:
    """A unit in the last place."""
    if not dtypes.is_float(dtype):
        return np.ones(())
    info = ml_dtypes.finfo(dtype)
    _, exponents = np.frexp(np.maximum(magnitudes, float(info.smallest_normal)))
    return np.ldexp(1.0, exponents - 1 - info.nmant)


def _extremes(array: np.ndarray) -> np.ndarray:
    """The elements with the outermost bit patterns, found without a temporary of the array's size.

    If any element is not finite, or not zero, then so is one of these.
    """
    signed, unsigned = (array.view(f"{kind}{array.itemsize}") for kind in "iu")
    codes = np.array([signed.min(), signed.max(), unsigned.max().view(signed.dtype)])
    return codes.view(array.dtype).astype(np.float64)


def _ungrouped(problem: Problem, shape: Sequence[int], place: Sequence[int]) -> list[int]:
    """An index into the `grouped` result, as one into the caller's array."""
    axis = 0 if problem.direction == Direction.BACKWARD_WEIGHTS else 1
    merged = [*place[:axis], place[axis] * shape[axis + 1] + place[axis + 1], *place[axis + 2 :]]
    outer, channel, *space = merged
    return [outer, *space, channel] if problem.channels_last else [outer, channel, *space]
