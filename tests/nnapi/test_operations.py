"""What Android's vectors leave out: Samsung ONE's extra cases, ties, and changing sizes."""

import itertools

import numpy as np
import pytest

import opkiln
from harness import BACKENDS, assert_same, random_array
from nnapi.building import FLOATS, INTS, Declared, call, like, run, single

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
SHAPES = [(5,), (3, 4), (2, 3, 4), (2, 1, 3, 4)]


def sample(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random(shape) < 0.5 if dtype is bool else random_array(rng, shape, dtype)


def check(name, arguments, expected, backend):
    assert_same(run(name, arguments, like(expected), backend=backend)[0], expected)


@pytest.mark.parametrize(
    ("padding", "stride_w", "stride_h", "height", "width", "top", "left"),
    [(1, 1, 1, 3, 4, 1, 0), (1, 2, 2, 5, 8, 1, 0), (2, 1, 1, 5, 5, 0, 0), (2, 3, 2, 8, 11, 0, 0)],
)
def test_transpose_conv_ex(backend, padding, stride_w, stride_h, height, width, top, left):
    x, filters = sample((2, 3, 4, 2)), sample((5, 3, 2, 2), seed=1)
    canvas = np.zeros((2, 16, 16, 5), np.float32)
    for row, column, i, j in itertools.product(range(3), range(4), range(3), range(2)):
        canvas[:, row * stride_h + i, column * stride_w + j] += x[:, row, column] @ filters[:, i, j].T
    arguments = [[2, height, width, 5], filters, x, padding, stride_w, stride_h]
    check("TRANSPOSE_CONV_EX", arguments, canvas[:, top : top + height, left : left + width], backend)


@pytest.mark.parametrize(("left", "right", "top", "bottom"), [(0, -1, 0, -1), (1, -2, 1, 0), (0, 1, 2, -5)])
def test_negative_trailing_padding_lengthens_a_transposed_convolution(backend, left, right, top, bottom):
    x, filters, bias = sample((2, 3, 4, 2)), sample((5, 3, 2, 2), seed=1), sample((5,), seed=2)
    canvas = np.zeros((2, 16, 16, 5), np.float32) + bias
    for row, column, i, j in itertools.product(range(3), range(4), range(3), range(2)):
        canvas[:, row * 2 + i, column * 3 + j] += x[:, row, column] @ filters[:, i, j].T
    arguments = [x, filters, bias, left, right, top, bottom, 3, 2, 0, False]
    check("TRANSPOSE_CONV_2D", arguments, canvas[:, top : 7 - bottom, left : 11 - right], backend)


@pytest.mark.parametrize(
    ("name", "padding"), [("TRANSPOSE_CONV_2D", [-1, 0, 0, 0]), ("CONV_2D", [0, -1, 0, 0])]
)
def test_other_padding_may_not_be_negative(backend, name, padding):
    arguments = [sample((1, 3, 3, 1)), sample((1, 2, 2, 1)), sample((1,)), *padding, 1, 1, 0, False]
    with pytest.raises(opkiln.ModelError, match="holds -1; expected at least 0"):
        run(name, arguments, Declared(FLOATS), backend=backend)


@pytest.mark.parametrize(("align_corners", "half_pixel"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("size", "factor"), [(46, None), (22, None), (45, None), (None, 0.2055)])
def test_nearest_positions_are_float32(backend, align_corners, half_pixel, size, factor):
    arguments = [size, 1] if size else [factor, 1.0]
    image = Declared(FLOATS, (1, 1, 0, 1))
    model = single("RESIZE_NEAREST_NEIGHBOR", [image, *arguments, False, align_corners, half_pixel], image)
    session = opkiln.InferenceSession(model, backend=backend)
    for length in (14, 26, 27, 224):
        count = size or int(np.float32(length) * np.float32(factor))
        scale = np.float32(length - align_corners) / np.float32(count - align_corners)
        positions = (np.arange(count, dtype=np.float32) + np.float32(half_pixel / 2)) * scale
        cells = np.floor(positions.astype(np.float64) + align_corners / 2).clip(0, length - 1)
        (got,) = call(session, np.arange(length, dtype=np.float32).reshape(1, 1, length, 1))
        assert got.ravel().tolist() == cells.tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_elementwise_operations_at_each_rank(backend, shape):
    x, integers, flags = sample(shape), sample(shape, np.int32), sample(shape, bool)
    check("SQRT", [abs(x)], np.sqrt(abs(x)), backend)
    check("NEG", [integers], -integers, backend)
    for other in (sample(shape, bool, 1), sample(shape[-2:], bool, 2), np.array([True])):
        check("LOGICAL_AND", [flags, other], flags & other, backend)


def test_equal_broadcasts_both_ways(backend):
    column, row = np.float32([[1], [2], [np.nan]]), np.float32([[2, 1, np.nan, 2]])
    check("EQUAL", [column, row], column == row, backend)


@pytest.mark.parametrize("alpha_shape", [(1, 2, 2, 3), (1, 1, 3)])
def test_prelu(backend, alpha_shape):
    x, alpha = sample((1, 2, 2, 3)), sample(alpha_shape, seed=1)
    check("PRELU", [x, alpha], np.where(x < 0, alpha * x, x), backend)
    steps, slopes = np.round(x * 4) * 2, np.round(alpha * 2)
    stored = [
        np.uint8(values + 128) for values in (steps, slopes, np.where(steps < 0, steps * slopes / 2, steps))
    ]
    check("PRELU", stored[:2], stored[2], backend)


@pytest.mark.parametrize("axes", [[1], [0, -1, 0]])
def test_quantized_reduce_max(backend, axes):
    x = sample((4, 3, 2), np.uint8)
    check("REDUCE_MAX", [x, axes, False], x.max(tuple(set(axes))), backend)


@pytest.mark.parametrize("radius", [0, 2, 1 << 30])
def test_local_response_normalization(backend, radius):
    x = sample((1, 2, 2, 6))
    sums = np.stack([(x[..., max(i - radius, 0) : i + radius + 1] ** 2).sum(-1) for i in range(6)], -1)
    check("LOCAL_RESPONSE_NORMALIZATION", [x, radius, 9.0, 4.0, 0.5], x / np.sqrt(9 + 4 * sums), backend)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8])
@pytest.mark.parametrize("rows", [(), (2,)])
def test_top_k_puts_the_larger_index_first_on_a_tie(backend, dtype, rows):
    x = np.tile(np.array([3, 7, 1, 7, 3], dtype), (*rows, 1))
    values, indices = run("TOPK_V2", [x, 3], like(x), Declared(INTS), backend=backend)
    assert_same(values, x[..., [1, 3, 4]])
    assert_same(indices, np.tile(np.int32([3, 1, 4]), (*rows, 1)))


def test_integer_division_floors_and_survives_zero(backend):
    a, b = np.int32([7, -7, 7, -8, 5, -(2**31)]), np.int32([2, 2, -2, -2, 0, 3])
    check("DIV", [a, b, 0], np.int32([3, -4, -4, 4, 0, -715827883]), backend)


def test_gather_refuses_a_negative_index(backend):
    with pytest.raises(opkiln.InputError, match="index -1 is out of range"):
        run("GATHER", [sample((3,)), 0, np.int32([0, -1])], Declared(FLOATS), backend=backend)


def test_one_session_takes_any_image_size_and_run_time_parameters(backend):
    arguments = [Declared(FLOATS), Declared("FLOAT32"), Declared("FLOAT32"), False]
    model = single("RESIZE_NEAREST_NEIGHBOR", arguments, Declared(FLOATS))
    session = opkiln.InferenceSession(model, backend=backend)
    for shape, wider, taller in [((1, 2, 3, 1), 2, 3), ((2, 4, 2, 3), 3, 1), ((0, 2, 2, 1), 2, 2)]:
        x = sample(shape)
        assert_same(call(session, x, wider, taller)[0], x.repeat(taller, 1).repeat(wider, 2))
