"""Positions and steps at the limits of int64, fed to a session whose plans were made for other values."""

import itertools

import numpy as np
import pytest

import opkiln
from harness import BACKENDS, assert_same, onnx_session

MIN, MAX = -(1 << 63), (1 << 63) - 1
X = np.arange(5, dtype=np.float32)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def feeds(**numbers):
    return {name: np.array(value, np.int64) for name, value in numbers.items()}


def test_slice(backend):
    text = """g (float[n] x, int64[1] start, int64[1] end, int64[1] step) => (y) <int64[1] axis = {0}> {
        y = Slice(x, start, end, axis, step)
    }"""
    session = onnx_session(text, backend=backend)
    places = [1, -2, MAX, MIN, MIN + 1]
    for step, start, end in itertools.product([1, -1, MAX, MIN], places, places):
        (y,) = session.run(None, {"x": X} | feeds(start=[start], end=[end], step=[step]))
        assert_same(y, X[max(start, -len(X)) : end : step])


def test_range(backend):
    session = onnx_session(
        "g (int64 a, int64 b, int64 step) => (y) { y = Range(a, b, step) }", backend=backend
    )
    for a, b, step in [
        (0, 5, 2),
        (0, 5, MAX),
        (MAX - 3, MAX, 2),
        (MIN, MAX, 1 << 62),
        (MAX, MIN, 1),
        (5, 0, -2),
        (5, 0, MIN),
        (MAX, MIN, MIN),
        (MIN, MAX, -1),
    ]:
        assert session.run(None, feeds(a=a, b=b, step=step))[0].tolist() == list(range(a, b, step))
    with pytest.raises(opkiln.OpkilnError):
        session.run(None, feeds(a=MIN, b=MAX, step=1))


def test_range_up_to_a_size_by_a_stored_step(backend):
    text = f"""g (float[n] x) => (y) <int64 a = {{0}}, int64 step = {{{MAX}}}> {{
        n = Size(x)
        y = Range(a, n, step)
    }}"""
    session = onnx_session(text, backend=backend)
    for x in (X, X[:0], X[:1]):
        assert session.run(None, {"x": x})[0].tolist() == list(range(0, len(x), MAX))


@pytest.mark.parametrize(
    ("node", "valid", "expected", "invalid"),
    [
        ("y = Pad(x, p)", [1, -1], [0, 0, 1, 2, 3], [[MAX, MAX], [MIN, MIN], [MAX, 2], [MIN, 0]]),
        ("y, z = Split(x, p)", [2, 3], [0, 1], [[MAX, MIN + 6], [MIN, MIN + 5], [MAX, MAX]]),
        ("y = Reshape(x, p)", [1, 5], [[0, 1, 2, 3, 4]], [[MAX, MAX - 4], [MIN, -1], [MAX, -1]]),
    ],
)
def test_sizes_that_fit_only_if_they_wrap_are_refused(backend, node, valid, expected, invalid):
    session = onnx_session(f"g (float[n] x, int64[2] p) => (y) {{ {node} }}", backend=backend)
    for sizes in invalid:
        assert session.run(None, {"x": X} | feeds(p=valid))[0].tolist() == expected
        with pytest.raises(opkiln.OpkilnError):
            session.run(None, {"x": X} | feeds(p=sizes))
