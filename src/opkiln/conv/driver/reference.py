"""Convolution in float64, from its definition, at a grid of positions. It shares no code with the kernels.

Every direction sums the terms of one relation between an image, a filter and a feature map:

    features[n, g, k, o] ~ image[n, g, c, o * stride + t * dilation - padding] * filter[g, k, c, t]

x is the image and y the features; a transposed convolution swaps the two.
"image", "features" and "filter" are the tensors' *roles*. n is the batch, g the group, k and c its output and
input channels, o a position in the features, and t a tap of the filter. A *grid* is a list of positions along
each axis, and stands for every combination of them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opkiln.conv.problem import Direction, Problem
from opkiln.graph import DType, dtypes

Index = range | np.ndarray
"""Rising positions along an axis."""

BLOCK = 1 << 20
"""The most elements of an operand that are widened at once."""

_AXES = {"image": "ngc", "features": "ngk", "filter": "gkc"}
_SPACE = "dhw"


def grouped(problem: Problem, array: np.ndarray, is_filter: bool) -> np.ndarray:
    """A view with the axes of the relation: channels first, and the groups apart."""
    array = np.moveaxis(array, -1, 1) if problem.channels_last else array
    axis = 0 if is_filter else 1
    split = problem.groups, array.shape[axis] // problem.groups
    return array.reshape(*array.shape[:axis], *split, *array.shape[axis + 1 :])


def take(array: np.ndarray, grid: Sequence[Index]) -> np.ndarray:
    """The elements at every combination of the grid's positions."""
    slices = [_as_slice(index) for index in grid]
    scattered = [axis for axis, piece in enumerate(slices) if piece is None]
    front = range(len(scattered))
    view = np.moveaxis(array[tuple(piece or slice(None) for piece in slices)], scattered, front)
    return np.moveaxis(view[np.ix_(*(grid[axis] for axis in scattered))], front, scattered)


def sums_at(
    problem: Problem, operands: Sequence[np.ndarray], grid: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of the terms, and of their absolute values. `grid` indexes the `grouped` result."""
    *roles, result = _roles(problem)
    arrays = [grouped(problem, x, role == "filter") for x, role in zip(operands, roles, strict=True)]
    space = _SPACE[: len(problem.stride)]
    # One einsum takes one tap, so the filter has no spatial axes in it.
    axes = {"image": _AXES["image"] + space, "features": _AXES["features"] + space, "filter": _AXES["filter"]}
    formula = f"{axes[roles[0]]},{axes[roles[1]]}->{axes[result]}"
    sums, magnitudes = np.zeros((2, *map(len, grid)))

    for indices in _terms(problem, dict(zip(roles, arrays, strict=True)), result, grid):
        lengths: dict[str, int] = {}
        for role in roles:
            lengths.update(zip(axes[role], map(len, indices[role]), strict=False))
        for block in _blocks(lengths, [axes[role] for role in roles]):
            parts = {role: _within(block, axes[role], indices[role]) for role in axes}
            factors = []
            for array, role, round_to in zip(arrays, roles, problem.round_to, strict=True):
                shape = [len(index) for index in parts[role][: len(axes[role])]]
                factors.append(_widened(take(array, parts[role]), round_to).reshape(shape))
            _add(sums, parts[result], np.einsum(formula, *factors, optimize=True))
            _add(magnitudes, parts[result], np.einsum(formula, *map(np.abs, factors), optimize=True))
    return sums, magnitudes


def _roles(problem: Problem) -> tuple[str, str, str]:
    """Of the two operands and the result."""
    x, y = ("features", "image") if problem.transposed else ("image", "features")
    return {
        Direction.FORWARD: (x, "filter", y),
        Direction.BACKWARD_DATA: (y, "filter", x),
        Direction.BACKWARD_WEIGHTS: (y, x, "filter"),
    }[problem.direction]


def _terms(
    problem: Problem, operands: dict[str, np.ndarray], result: str, grid: Sequence[np.ndarray]
) -> Iterator[dict[str, list[Index]]]:
    """For each tap of the filter, the positions that meet: in each operand, and within the result's grid."""
    # The three leading axes of each tensor: in full if they are summed over, and else the grid's positions.
    outer: dict[str, Index] = {}
    for role, x in operands.items():
        outer.update(zip(_AXES[role], map(range, x.shape), strict=False))
    outer.update(zip(_AXES[result], grid, strict=False))
    leading: dict[str, list[Index]] = {role: [outer[axis] for axis in _AXES[role]] for role in operands}
    leading[result] = [range(len(index)) for index in grid[:3]]
    along = [list(_terms_along(problem, axis, result, sampled)) for axis, sampled in enumerate(grid[3:])]
    for per_axis in itertools.product(*along):
        yield {role: [*leading[role], *(positions[role] for positions in per_axis)] for role in _AXES}


def _terms_along(problem: Problem, axis: int, result: str, sampled: np.ndarray) -> Iterator[dict[str, Index]]:
    """`_terms` along one spatial axis. Taps that meet only padding are left out."""
    image, features, taps = (
        problem.space(s)[axis] for s in (problem.x_shape, problem.y_shape, problem.w_shape)
    )
    if problem.transposed:
        image, features = features, image
    stride = problem.stride[axis]
    for index_in_grid, tap in enumerate(sampled.tolist() if result == "filter" else range(taps)):
        offset = tap * problem.dilation[axis] - problem.padding[axis][0]
        # The features from `first` to `end` are those for which this tap lies inside the image.
        first = max(0, -(offset // stride))
        end = min(features, (image - 1 - offset) // stride + 1)
        positions: dict[str, Index] = {"filter": range(index_in_grid, index_in_grid + 1)}
        if result == "filter":
            positions["features"] = range(first, end)
            positions["image"] = range(first * stride + offset, end * stride + offset, stride)
        elif result == "features":
            (in_grid,) = np.nonzero((first <= sampled) & (sampled < end))
            positions |= {"features": in_grid, "image": sampled[in_grid] * stride + offset}
        else:
            places, remainders = np.divmod(sampled - offset, stride)
            (in_grid,) = np.nonzero((remainders == 0) & (first <= places) & (places < end))
            positions |= {"features": places[in_grid], "image": in_grid}
        if len(positions["image"]):
            yield positions


def _blocks(lengths: dict[str, int], operand_axes: Sequence[str]) -> Iterator[dict[str, slice]]:
    """Cuts the axes so that no operand has more than `BLOCK` elements in a block."""
    steps = dict(lengths)
    for axes in operand_axes:
        while math.prod(steps[axis] for axis in axes) > BLOCK:
            longest = max(axes, key=lambda axis: steps[axis])
            steps[longest] = (steps[longest] + 1) // 2
    cuts = [[slice(i, i + step) for i in range(0, lengths[axis], step)] for axis, step in steps.items()]
    return (dict(zip(steps, block, strict=True)) for block in itertools.product(*cuts))


def _within(block: dict[str, slice], axes: str, indices: Sequence[Index]) -> list[Index]:
    """A filter's taps come after its named axes, and are not cut."""
    return [*(index[block[axis]] for axis, index in zip(axes, indices, strict=False)), *indices[len(axes) :]]


def _widened(values: np.ndarray, round_to: DType | None) -> np.ndarray:
    if round_to is not None:
        values = np.clip(values.astype(np.float32), *dtypes.finite_range(round_to)).astype(round_to)
    return values.astype(np.float64, order="C")


def _add(total: np.ndarray, grid: Sequence[Index], values: np.ndarray) -> None:
    slices = tuple(map(_as_slice, grid))
    total[slices if all(slices) else np.ix_(*grid)] += values.reshape([*map(len, grid)])


def _as_slice(index: Index) -> slice | None:
    """Slicing is many times faster than gathering. None if the positions are not evenly spaced."""
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    is_even = isinstance(index, range) or (np.diff(index) == step).all()
    return slice(int(index[0]), int(index[-1]) + 1, step) if is_even else None
