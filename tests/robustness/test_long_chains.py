"""No walk over a graph recurses on its depth. OPKILN_CHAIN_LENGTH sets how deep these graphs are."""

import inspect
import os
import sys

import numpy as np
import onnx
import pytest

import opkiln
from harness import BACKENDS, assert_same, onnx_model

LENGTH = int(os.environ.get("OPKILN_CHAIN_LENGTH", "200"))
_SPARE_FRAMES = 150
"""Fewer than the chains have links, so that a short chain shows what a long one would."""

CONSTANTS = """float one = {1}, int64[1] zero = {0}, int64[1] first = {1}, int64[1] second = {2},
    int64[1] end = {9223372036854775807}, int64[2] wide = {6, -1}, int64[2] tall = {-1, 6},
    int64[1] back = {-1}, int64[4] rows = {1, 0, 0, 0}, int64[6] order = {5, 0, 1, 2, 3, 4},
    int64[4] image = {1, 6, -1, 1}, float[6, 1, 1, 1] gains = {1, 1, 1, 1, 1, -1}, int64 twice = {2},
    bool yes = {1}, float step = {0.25}, uint8 middle = {128}"""
ROTATION = np.roll(np.eye(6, dtype=np.float32), 1, axis=1)
TABLE = np.arange(600, dtype=np.float32).reshape(100, 6)


def repeated(step, x):
    for _ in range(LENGTH):
        x = step(x)
    return x


def shuffled(x):
    return x.reshape(6, -1).T


# For each chain: what leads up to it, one link from `@in` to `@out`, what follows it, and the same in NumPy.
CHAINS = {
    "add": ("", "@out = Add(@in, one)", "", lambda x: x + LENGTH),
    "add after a product": (
        "start = MatMul(x, rotation)",
        "@out = Add(@in, one)",
        "grouped = Unsqueeze(@in, zero)  y = Squeeze(grouped, zero)",
        lambda x: x @ ROTATION + LENGTH,
    ),
    "constants": (
        "start = Identity(table)",
        "@out = Add(@in, one)",
        "sums = ReduceSum(@in, zero)  y = Mul(x, sums)",
        lambda x: x * (TABLE + LENGTH).sum(0),
    ),
    "concat": ("", "@out = Concat<axis = 0>(@in, x)", "", lambda x: np.tile(x, (LENGTH + 1, 1))),
    "pad": ("", "@out = Pad(@in, rows)", "", lambda x: np.pad(x, [(LENGTH, 0), (0, 0)])),
    "views before a product": (
        "",
        "@a = Reshape(@in, wide)  @out = Transpose(@a)",
        "y = MatMul(@in, rotation)",
        lambda x: repeated(shuffled, x) @ ROTATION,
    ),
    "views of dequantized data": (
        "codes = QuantizeLinear(x, step, middle)  start = DequantizeLinear(codes, step, middle)",
        "@a = Reshape(@in, wide)  @out = Transpose(@a)",
        "y = MatMul(@in, rotation)",
        lambda x: repeated(shuffled, x) @ ROTATION,
    ),
    "pads to an even length": (
        "",
        "@a = Shape<end = 1>(@in)  @b = Mod(@a, second)  @c = Mul(@b, rows)  @out = Pad(@in, @c)",
        "",
        lambda x: np.pad(x, [(len(x) % 2, 0), (0, 0)]),
    ),
    "slices": (
        f"count = Constant<value = int64[2] {{{LENGTH + 1}, 1}}>()  start = Tile(x, count)",
        "@out = Slice(@in, first, end)",
        "",
        lambda x: np.tile(x, (LENGTH + 1, 1))[LENGTH:],
    ),
    "gather": ("", "@out = Gather<axis = 1>(@in, order)", "", lambda x: np.roll(x, LENGTH, axis=1)),
    "matmul": ("", "@out = MatMul(@in, rotation)", "", lambda x: np.roll(x, LENGTH, axis=1)),
    "conv": (
        "turned = Transpose(x)  start = Reshape(turned, image)",
        "@out = Conv<group = 6>(@in, gains)",
        "flat = Reshape(@in, wide)  y = Transpose(flat)",
        lambda x: x * np.float32([1, 1, 1, 1, 1, (-1) ** LENGTH]),
    ),
    "shapes": (
        "start = Shape<end = 1>(x)",
        "@a = Add(@in, second)  @b = Div(@a, second)  @out = Max(@b, @in)",
        "size = Cast<to = 1>(@in)  y = Mul(x, size)",
        lambda x: x * len(x),
    ),
    "loop": (
        "",
        """@out = Loop(twice, yes, @in)
            <body = b (int64 @i, bool @go, float[n, 6] @a) => (bool @on, float[n, 6] @b)
            { @on = Identity(@go)  @b = Add(@a, one) }>""",
        "",
        lambda x: x + 2 * LENGTH,
    ),
    "sequence": (
        "start = SequenceConstruct(x)",
        "@a = SequenceInsert(@in, x)  @out = SequenceErase(@a)",
        "y = ConcatFromSequence<axis = 0>(@in)",
        lambda x: x,
    ),
}


def chain_model(head, link, tail):
    def named(text, index):
        return text.replace("@in", f"t{index}").replace("@out", f"t{index + 1}").replace("@", f"t{index}_")

    lines = [head or "start = Identity(x)", "t0 = Identity(start)"]
    lines += [named(link, index) for index in range(LENGTH)]
    lines.append(named(tail or "y = Identity(@in)", LENGTH))
    model = onnx_model(f"g (float[n, 6] x) => (float[m, 6] y) <{CONSTANTS}> {{ {' '.join(lines)} }}")
    for name, array in {"rotation": ROTATION, "table": TABLE}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.fixture
def shallow_stack():
    opkiln.InferenceSession(onnx_model("g (float x) => (float y) { y = Neg(x) }"))  # imports go deep
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + _SPARE_FRAMES)
    yield
    sys.setrecursionlimit(usual)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", CHAINS)
def test_a_long_chain_runs(kind, backend, shallow_stack):
    *parts, expected = CHAINS[kind]
    session = opkiln.InferenceSession(chain_model(*parts), backend=backend)
    for rows in (5, 3):
        x = np.random.default_rng(rows).integers(-9, 9, (rows, 6)).astype(np.float32)
        assert_same(session.run(None, {"x": x})[0], expected(x))
    assert "return" in session.explain({"x": x})
