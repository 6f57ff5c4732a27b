"""Conversions of the four float8 types in generated code, against `ml_dtypes`."""

import numpy as np
import pytest

from harness import BACKENDS, COMPILED, check_twins, program, steps_of
from opkiln import ops
from opkiln.conv.lowering import random_keys
from opkiln.graph import dtypes

each_type = pytest.mark.parametrize("dtype", dtypes.FLOAT8, ids=str)


def all_codes(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def around_boundaries(dtype, wide=np.float32):
    """Every finite value and every midpoint, with the two floats on either side of each."""
    values = all_codes(dtype).astype(wide)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [-0.0]]).astype(wide)
    above, below = (np.nextafter(points, wide(side)) for side in (np.inf, -np.inf))
    return np.concatenate(
        [points, above, below, np.nextafter(above, wide(np.inf)), np.nextafter(below, wide(-np.inf))]
    )


def assert_same_codes(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    assert actual.dtype == expected.dtype
    assert np.isnan(actual.astype(np.float32)[is_nan]).all()
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@each_type
def test_all_codes_widen_exactly(dtype, target):
    (wide,) = program(ops.widen, [None])([all_codes(dtype)])
    assert_same_codes(wide, all_codes(dtype).astype(np.float32))


@each_type
def test_casts_round_as_ml_dtypes_does(dtype, target):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 1 << 32, 20_000, np.uint32).view(np.float32)
    near = np.float32(dtypes.finite_range(dtype)[1]) * np.linspace(-1.3, 1.3, 1041, dtype=np.float32)
    x = np.concatenate(
        [around_boundaries(dtype), anything, near, np.float32([np.inf, -np.inf, np.nan, 1e-45])]
    )
    (codes,) = program(lambda x: ops.cast(x, dtype), [None])([x])
    with np.errstate(all="ignore"):
        assert_same_codes(codes, x.astype(dtype))


@each_type
def test_float64_rounds_once(dtype):
    check_twins(lambda x: ops.cast(x, dtype), around_boundaries(dtype, np.float64), tolerance=0)


@each_type
@pytest.mark.parametrize("backend", BACKENDS)
def test_rounding_saturates_beyond_the_finite_range(dtype, backend):
    top = dtypes.finite_range(dtype)[1]
    inside, beyond = around_boundaries(dtype), np.float32([top * 1.01, top * 1.2, 3e38, np.inf])
    x = np.concatenate([inside, beyond, -beyond, [np.nan]], dtype=np.float32)
    (codes,) = program(lambda x: ops.round_to_nearest(x, dtype), [None], backend)([x])
    assert_same_codes(
        codes, np.concatenate([inside, [top] * 4, [-top] * 4, [np.nan]], dtype=np.float32).astype(dtype)
    )


@each_type
def test_arithmetic_and_casts_need_no_host_step(dtype):
    def build(x):
        return ops.cast(x * x, dtypes.float16), ops.cast(ops.cast(x, dtypes.int32), dtype)

    check_twins(build, all_codes(dtype), tolerance=0)
    assert not any(step.host for step in steps_of(build, all_codes(dtype)))


def at_random(values, dtype, draws, backend=COMPILED, seed=1):
    x = np.repeat(np.float32(values)[:, None], draws, 1)
    rows, columns = random_keys(seed, [range(n) for n in x.shape])
    build = program(lambda x, *keys: ops.round_at_random(x, dtype, keys), [None] * 3, backend)
    return build([x, rows[:, None], columns[None]])[0]


@pytest.mark.parametrize("dtype", [*dtypes.FLOAT8, dtypes.float16, dtypes.bfloat16, dtypes.int8], ids=str)
def test_stochastic_rounding_is_unbiased_between_the_two_neighbours(dtype):
    values, draws = np.float32([0.3, -1.07, 1.99, 100.1, 2.3e-3, -1e-4, 7e-6, 4.1e-8]), 40_000
    rounded = at_random(values, dtype, draws).astype(np.float64)
    every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        grid = np.unique(every.astype(np.float64))
    above = np.searchsorted(grid, values)
    for value, drawn, low, high in zip(values, rounded, grid[above - 1], grid[above], strict=True):
        assert set(drawn) <= {low, high}
        deviation = np.sqrt((value - low) * (high - value) / draws)
        assert abs(drawn.mean() - value) <= 4.5 * deviation


@each_type
def test_stochastic_rounding_keeps_exact_values_and_saturates(dtype):
    codes, top = all_codes(dtype).astype(np.float32), dtypes.finite_range(dtype)[1]
    values = np.concatenate([codes, [top * 1.001, -3e38, np.inf]], dtype=np.float32)
    expected = np.repeat(np.clip(values, -top, top)[:, None], 50, 1).astype(dtype)
    assert_same_codes(at_random(values, dtype, 50), expected)


def test_stochastic_rounding_depends_on_the_seed_and_not_on_the_back_end():
    first, twin, other = (
        at_random([0.3, 5.5], dtypes.float8_e5m2, 500, backend, seed).tobytes()
        for backend, seed in ((COMPILED, 1), ("reference", 1), (COMPILED, 2))
    )
    assert first == twin != other
