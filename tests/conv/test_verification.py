"""The float64 reference against loops over the definition, and wrong results against the reference."""

import itertools

import numpy as np
import pytest

from harness import random_array
from opkiln.conv import Direction, Problem
from opkiln.conv.driver import reference, verification
from opkiln.conv.driver.verification import sample, verify
from opkiln.graph import dtypes

GEOMETRIES = {
    "1-D": ((2, 3, 11), (4, 3, 3), {"stride": 2, "padding": [(2, 1)], "dilation": 2}),
    "grouped": ((2, 4, 7, 6), (6, 2, 3, 2), {"stride": (2, 1), "padding": (1, 3), "groups": 2}),
    "depthwise": ((1, 6, 5, 5), (5, 3, 3, 1), {"padding": 1, "groups": 5, "layout": "NHWC"}),
    "3-D": ((1, 4, 5, 4, 2), (3, 2, 1, 3, 2), {"stride": (1, 3, 2), "padding": 1, "layout": "NDHWC"}),
    "transposed": (
        (2, 4, 4, 5),
        (4, 3, 3, 2),
        {"stride": (2, 3), "padding": (1, 0), "groups": 2, "transposed": True, "output_padding": (1, 2)},
    ),
}


def operands_of(problem):
    rng = np.random.default_rng(0)
    return [random_array(rng, *x) for x in zip(problem.operand_shapes, problem.operand_types, strict=True)]


def by_loops(problem, operands):
    names = {"forward": "xwy", "backward_data": "ywx", "backward_weights": "yxw"}[problem.direction]
    arrays = [*(x.astype(np.float64) for x in operands), np.zeros(problem.result_shape)]
    views = [np.moveaxis(x, -1, 1) if problem.channels_last else x for x in arrays]
    tensors = dict(zip(names, views, strict=True))
    wide, narrow = "yx" if problem.transposed else "xy"
    filters, channels, *taps = tensors["w"].shape
    before = np.array(problem.padding)[:, 0]
    for place, tap in itertools.product(np.ndindex(tensors[narrow].shape[2:]), np.ndindex(*taps)):
        cell = np.multiply(place, problem.stride) + np.multiply(tap, problem.dilation) - before
        if (cell >= 0).all() and (cell < tensors[wide].shape[2:]).all():
            for n, k, c in np.ndindex(problem.x_shape[0], filters, channels):
                group = k // (filters // problem.groups)
                at = {wide: (n, group * channels + c, *cell), narrow: (n, k, *place), "w": (k, c, *tap)}
                first, second, result = (at[name] for name in names)
                views[2][result] += views[0][first] * views[1][second]
    return arrays[2]


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("sampled", [False, True])
def test_reference_follows_the_definition(geometry, direction, sampled, monkeypatch):
    x_shape, w_shape, keywords = GEOMETRIES[geometry]
    problem = Problem(x_shape, w_shape, "float32", direction, **keywords)
    operands = operands_of(problem)
    is_filter = direction == Direction.BACKWARD_WEIGHTS
    expected = reference.grouped(problem, by_loops(problem, operands), is_filter)
    if sampled:
        monkeypatch.setattr(verification, "MOST_POSITIONS", expected.size // 2)
        monkeypatch.setattr(reference, "BLOCK", 24)
    grid = sample(expected.shape, 1, is_filter, seed=1)
    sums, magnitudes = reference.sums_at(problem, operands, grid)
    np.testing.assert_allclose(sums, expected[np.ix_(*grid)], atol=1e-12)
    absolute = reference.grouped(problem, by_loops(problem, map(np.abs, operands)), is_filter)
    np.testing.assert_allclose(magnitudes, absolute[np.ix_(*grid)], atol=1e-12)


def solved(dtype, scale=0.25, **keywords):
    problem = Problem((2, 4, 5, 5), (4, 2, 3, 3), dtype, groups=2, **keywords)
    operands = operands_of(problem)
    exact = np.clip(by_loops(problem, operands) * scale, *dtypes.finite_range(problem.out_dtype))
    return problem, operands, exact.astype(problem.out_dtype)


@pytest.mark.parametrize("dtype", [*dtypes.FLOAT8, dtypes.float16, dtypes.bfloat16, dtypes.int8], ids=str)
def test_one_code_off_fails_and_is_located(dtype):
    scale, keywords = (1, {"out_dtype": "int32"}) if dtype == dtypes.int8 else (0.25, {})
    problem, operands, result = solved(dtype, scale, **keywords)
    assert verify(problem, operands, result, scale=scale).failure is None
    result.view(f"u{result.itemsize}")[1, 3, 2, 0] ^= 1
    failure = verify(problem, operands, result, scale=scale).failure
    assert failure.startswith("1 of 72 positions are wrong: [1, 3, 2, 0] is")


@pytest.mark.parametrize("dtype", [*dtypes.FLOAT8, dtypes.float16, dtypes.float32], ids=str)
def test_shifted_zero_and_nan_results_fail(dtype):
    problem, operands, result = solved(dtype)
    assert "wrong" in verify(problem, operands, np.roll(result, 1), scale=0.25).failure
    assert "all zero" in verify(problem, operands, np.zeros_like(result), scale=0.25).failure
    for nan in (np.nan, -np.nan):
        result[0, 1, 1, 1] = nan
        assert "NaN" in verify(problem, operands, result, scale=0.25).failure


def test_float32_is_not_allowed_the_error_of_a_narrower_sum():
    problem, operands, result = solved("float32")
    verdict = verify(problem, operands, result, scale=0.25)
    assert (verdict.failure, verdict.positions) == (None, 72)
    assert 0 < verdict.error < 1e-7
    for solver in ("direct", "winograd"):
        assert verify(problem, operands, result * np.float32(1 + 2e-5), scale=0.25, solver=solver).failure


def test_a_result_that_vanishes_verifies_nothing():
    problem, operands, result = solved("float8_e4m3fn", scale=1e-9)
    assert "all zero" in verify(problem, operands, result, scale=1e-9).failure


def test_float8_saturates():
    problem, operands, result = solved("float8_e4m3fnuz", scale=256)
    assert (result == 240).any()
    assert verify(problem, operands, result, scale=256).failure is None


def test_stochastic_rounding_may_take_either_neighbour_and_no_other():
    problem, operands, nearest = solved("float8_e4m3fn")
    rounded_up = np.abs(nearest.astype(np.float64)) > np.abs(by_loops(problem, operands) * 0.25)
    toward_zero = (nearest.view(np.uint8) - rounded_up).view(nearest.dtype)
    beyond = (nearest.view(np.uint8) + rounded_up).view(nearest.dtype)
    assert verify(problem, operands, toward_zero, scale=0.25).failure
    assert not verify(problem, operands, toward_zero, scale=0.25, rounding="stochastic").failure
    assert verify(problem, operands, beyond, scale=0.25, rounding="stochastic").failure


def test_operands_are_rounded_on_the_way_in():
    problem, operands, unrounded = solved("float16", 1, round_to=("float8_e4m3fnuz", "float8_e5m2fnuz"))
    rounded = [x.astype(dtype) for x, dtype in zip(operands, problem.round_to, strict=True)]
    assert verify(problem, operands, by_loops(problem, rounded).astype(np.float16)).failure is None
    assert verify(problem, operands, unrounded).failure


def test_a_large_result_is_sampled_with_its_corners():
    shape = (128, 1, 256, 512, 512)
    grid = sample(shape, 256, False, seed=0)
    assert 1e5 < np.prod([len(axis) for axis in grid]) <= verification.MOST_POSITIONS
    for axis, size in zip(grid, shape, strict=True):
        assert (axis[0], axis[-1]) == (0, size - 1)
        assert (np.diff(axis) > 0).all()
    assert [len(axis) for axis in sample((1, 256, 256, 1, 1), 1 << 25, True, seed=0)] == [1, 3, 3, 1, 1]


def test_sampling_sees_a_wrong_corner_and_nan_anywhere(monkeypatch):
    monkeypatch.setattr(verification, "MOST_POSITIONS", 1)
    problem = Problem((1, 2, 40), (2, 2, 1))
    operands = operands_of(problem)
    right = by_loops(problem, operands).astype(np.float32)
    assert verify(problem, operands, right).positions == 6
    for place, value in [*((place, np.nan) for place in range(40)), (0, 9), (39, 9)]:
        result = right.copy()
        result[0, 1, place] = value
        assert verify(problem, operands, result).failure
