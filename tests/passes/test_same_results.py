"""Cases in which a rewrite or a fast path could change a result, and must not."""

import numpy as np
import pytest

from harness import BACKENDS, assert_same, check_twins, onnx_session, program, random_array, steps_of
from opkiln import conv, ops
from opkiln.graph import dtypes

RNG = np.random.default_rng(0)
IMAGE = random_array(RNG, (1, 30, 33, 32))
LEARNED = random_array(RNG, (3, 3, 32, 32)) / 17
LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1


def convolve(image, filters=LEARNED):
    return ops.conv(image, ops.constant(filters.astype(np.float32)), before=[1, 1], after=[1, 1])


def uses_winograd(build):
    return any("winograd" in step.kernel for step in steps_of(build, IMAGE))


def with_one_filter(weights):
    filters = LEARNED.copy()
    filters[..., 20] = weights
    return filters


DESIGNED = {
    "ones": np.ones_like(LEARNED),
    "mean": np.full_like(LEARNED, 1 / 288),
    "whole numbers": RNG.integers(-50, 50, LEARNED.shape),
    "positive": abs(LEARNED),
    "one edge detector": with_one_filter(np.outer([0.3, 0.7, 0.3], [-1, 0, 1])[..., None]),
    "masked taps": LEARNED * np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]])[..., None, None],
    "pruned": np.where(abs(LEARNED) > 0.05, LEARNED, 0),
    "one infinite weight": with_one_filter(np.where(LEARNED[..., 0] > 0.15, np.inf, LEARNED[..., 0])),
}
SHOWS_ERRORS = {
    "comparison": lambda y: y > 0,
    "mask": lambda y: ops.where(y > 0, ops.tanh(y), 1),
    "threshold": lambda y: ops.where(y > 0.5, y, 0),
    "division": lambda y: 1 / (ops.relu(y) + 1e-8),
    "integer cast": lambda y: ops.cast(ops.transpose(y * 2, [0, 3, 1, 2]), dtypes.int32),
    "floor after pooling": lambda y: ops.floor(ops.pool("max", y, [2, 2])),
    "quantization": lambda y: ops.quantize(y, 0.1, ops.constant(0, np.int8)),
}
HIDES_ERRORS = {
    "nothing": lambda y: y,
    "leaky relu": lambda y: ops.where(y < 0, y * 0.1, y),
    "elu": lambda y: ops.where(y < 0, 2 * ops.expm1(y / 2), y),
    "gelu": ops.gelu,
    "mean": lambda y: ops.mean(y / 3, [1, 2]),
    "another product": lambda y: ops.matmul(y, ops.constant(LEARNED[0, 0])) > 0,
}


@pytest.mark.parametrize("kind", DESIGNED)
def test_designed_filters_are_summed_exactly(kind):
    assert not uses_winograd(lambda x: convolve(x, DESIGNED[kind]))


@pytest.mark.parametrize("kind", SHOWS_ERRORS | HIDES_ERRORS)
def test_winograd_serves_only_where_its_rounding_cannot_show(kind):
    follow = (SHOWS_ERRORS | HIDES_ERRORS)[kind]
    assert uses_winograd(lambda x: follow(convolve(x))) == (kind in HIDES_ERRORS)


def test_the_library_counts_exactly():
    mask = (RNG.random((2, 32, 40, 40)) < 0.5).astype(np.float32)
    assert conv.choose(conv.Problem(mask.shape, (32, 32, 3, 3))) == "winograd"
    counts = conv.forward(mask, np.ones((32, 32, 3, 3), np.float32))
    windows = np.lib.stride_tricks.sliding_window_view(mask.sum(1), (3, 3), (1, 2))
    np.testing.assert_array_equal(counts[:, 5], windows.sum((-1, -2)))


@pytest.mark.parametrize("outputs", [32, 1040], ids=["tiles of 4", "tiles of 2"])
@pytest.mark.parametrize("extreme", [-1e5, 1e20, -3.4e38, np.inf, np.nan])
def test_an_extreme_pixel_reaches_only_its_own_windows(extreme, outputs, target):
    filters, image = random_array(np.random.default_rng(1), (3, 3, 32, outputs)) / 17, IMAGE.copy()
    image[0, [0, 7, 13, 29], [0, 9, 22, 32], [0, 5, 31, 17]] = extreme
    actual, expected = (
        program(lambda x: convolve(x, filters), [image.shape], backend)([image])[0]
        for backend in BACKENDS[::-1]
    )
    scales = np.nan_to_num(abs(expected), posinf=0).max(-1, keepdims=True, initial=1)  # of each pixel
    np.testing.assert_allclose(actual / scales, expected / scales, rtol=0, atol=1e-5)


def test_a_channel_of_large_values_does_not_hide_an_extreme_pixel():
    image, filters = IMAGE.copy(), LEARNED.copy()
    image[..., 3] *= 1e6
    filters[:, :, 3] *= 1e-6
    image[0, 13, 22, 9] = 1e8
    actual, expected = (
        program(lambda x: convolve(x, filters), [image.shape], x)([image])[0] for x in BACKENDS[::-1]
    )
    actual[0, 12:15, 21:24] = expected[0, 12:15, 21:24] = 0
    assert_same(actual, expected)


def test_windows_that_lie_in_the_padding_give_exact_zeros():
    (y,) = check_twins(lambda x: ops.conv(x, ops.constant(LEARNED), after=[4, 4]), IMAGE, dynamic=False)
    assert not y[:, -2:].any()


@pytest.mark.parametrize("convolution", [ops.conv, ops.conv_transpose])
def test_groups_of_a_dynamic_size_are_not_taken_for_single_channels(convolution):
    image, filters = random_array(RNG, (1, 4, 4, 512)), random_array(RNG, (3, 3, 2, 256))
    check_twins(lambda x, filters: convolution(x, filters, 256), image, filters)


def test_a_hole_in_the_image_gives_exact_zeros():
    image = IMAGE.copy()
    image[0, 5:11, 14:18] = 0
    assert not check_twins(convolve, image, dynamic=False)[0][0, 6:10, 15:17].any()


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("geometry", [{"strides": [2, 2]}, {"dilations": [2, 1]}])
def test_a_transposed_convolution_does_not_spread_an_infinity(geometry, groups):
    image, filters = IMAGE[:, :5, :6, :4].copy(), LEARNED[:, :, : 4 // groups, :4].copy()
    image[0, 2, 3, 1] = np.inf
    check_twins(
        lambda x: ops.conv_transpose(x, ops.constant(filters), groups, **geometry), image, dynamic=False
    )


@pytest.mark.parametrize("scales", [(0.001, 1), (1, 0.001), (0.03, 0.03)])
def test_attention_scales_before_it_multiplies(scales):
    def attend(q, keys, v):
        return ops.matmul(ops.softmax(ops.matmul(q * scales[0], keys * scales[1])), v)

    huge, ones = np.full((2, 4, 4), 2e19, np.float32), np.ones((2, 4, 4), np.float32)
    assert {step.kernel for step in steps_of(attend, huge, huge, ones)} == {"copy", "attention"}
    assert_same(check_twins(attend, huge, huge, ones)[0], ones)


def test_attention_averages_huge_values_without_overflow():
    q, v = random_array(RNG, (2, 70, 8)) / 4, np.full((2, 70, 80), 2e38, np.float32)
    (y,) = check_twins(lambda q, v: ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(q, 1, 2))), v), q, v)
    assert_same(y, v)


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 77), (np.int8, -5), (np.uint8, 7)])
def test_a_weight_equal_to_its_zero_point_is_zero(dtype, zero):
    def multiply(x):
        return ops.matmul(x, ops.dequantize(ops.constant(np.full((512, 512), zero, dtype)), 0.0137, zero))

    assert not program(multiply, [None])([np.full((2, 512), 100, np.float32)])[0].any()


@pytest.mark.parametrize("shape", [(1, 0, 12, 24), (2, 3, 0, 24), (0, 3, 3, 24)])
def test_computed_filters_read_nothing_of_an_empty_image(shape):
    def pad_and_convolve(x, filters):
        return ops.conv(x, filters, before=[2, 2], after=[2, 2])

    assert not check_twins(pad_and_convolve, np.ones(shape, np.float32), LEARNED[:, :, :24].copy())[0].any()


def attend_with_bias(q, bias):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(q, 1, 2)) + bias), q)


@pytest.mark.parametrize(
    ("build", "declared", "calls"),
    [
        (convolve, [[1, "h", "w", 32]], [[(1, 4, 4, 32)], [(1, 40, 40, 32)], [(1, 12, 12, 32)]]),
        (
            lambda x, filters: ops.conv(x, filters, 2),
            [None, [3, 3, "c", "k"]],
            [[(1, 3, 3, 2), (3, 3, 1, 2)], [(2, 9, 30, 64), (3, 3, 32, 8)], [(1, 30, 3, 6), (3, 3, 3, 40)]],
        ),
        (
            attend_with_bias,
            [None, None],
            [[(2, 1, 8), (2, 1, 1)], [(2, 9, 8), (1, 1, 9)], [(1, 9, 8), (3, 9, 9)]],
        ),
    ],
    ids=["stored filters", "computed filters", "broadcasts"],
)
def test_the_same_input_gives_the_same_bits_whatever_ran_before(build, declared, calls):
    calls = [[random_array(RNG, shape) for shape in shapes] for shapes in calls]
    alone = [program(build, declared)(arrays)[0] for arrays in calls]
    for first in calls:
        run = program(build, declared)
        run(first)
        for arrays, expected in zip(calls, alone, strict=True):
            np.testing.assert_array_equal(run(arrays)[0], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_slices_with_fed_ends_at_the_limits_of_int64(backend):
    text = """g (float[n] x, int64[1] a, int64[1] b, int64[1] c) => (float[m] y) <int64[1] axis = {0}>
        { y = Slice(x, a, b, axis, c) }"""
    session, x = onnx_session(text, backend=backend), np.arange(5, dtype=np.float32)
    for step in (LOWEST, LOWEST + 1, -1, 2, HIGHEST):
        for start, stop in [(3, LOWEST), (HIGHEST, LOWEST), (-4, HIGHEST), (HIGHEST - 1, 1), (1, LOWEST + 1)]:
            (y,) = session.run(None, {"x": x, "a": [start], "b": [stop], "c": [step]})
            assert y.tolist() == x.tolist()[start:stop:step]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_arithmetic_on_shapes_is_that_of_their_type(dtype, backend):
    largest = np.iinfo(dtype).max

    def compute(size, maximum):
        near, far = size + (largest - 3), size * (largest // 2 + 1)
        power = size * 30_000 * size * 30_000 * size * size
        return [near, maximum(near, 0), far, maximum(far, 7) - far, maximum(power, 0)]

    run = program(
        lambda x: compute(ops.cast(ops.from_dims(x.shape), np.dtype(dtype)), ops.maximum), [None], backend
    )
    for length in (1, 3, 4, 2, 5, 400, 1000):
        expected = compute(np.array([length], dtype), np.maximum)
        np.testing.assert_array_equal(run([np.zeros(length)]), expected, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dims_are_exact_beyond_int64(backend):
    def build(x):
        a, b = ops.dims_of(x)
        return ops.from_dims([(a + b) // 4, (a * b) // (b * 2 + 1), a + b])

    run = program(build, [(2,)], backend)
    for a, b in [(5, 6), (HIGHEST, HIGHEST), (LOWEST, -9), (LOWEST, HIGHEST), (8, 1)]:
        wrapped = (a + b - LOWEST) % (1 << 64) + LOWEST
        assert run([np.array([a, b])])[0].tolist() == [(a + b) // 4, a * b // (b * 2 + 1), wrapped]
