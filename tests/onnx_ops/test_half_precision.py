"""A 16-bit model keeps float32 between its operators. Its casts and its outputs round."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import opkiln
from harness import onnx_model

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"])


def session_of(body, backend, kind="float16", result=None, **weights):
    model = onnx_model(f"g ({kind}[] x) => ({result or kind}[] y) {{ {body} }}", opset=17)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return opkiln.InferenceSession(model, backend=backend)


def run(body, x, backend, result=None, **weights):
    halves = {name: np.float16(array) for name, array in weights.items()}
    return session_of(body, backend, result=result, **halves).run(None, {"x": np.float16(x)})[0]


def test_a_written_out_norm_does_not_overflow(backend):
    body = "s = Mul(x, x)  m = ReduceMean<axes = [-1]>(s)  r = Sqrt(m)  y = Div(x, r)"
    assert run(body, [[800, 0, 0, 0]], backend).tolist() == [[2, 0, 0, 0]]


def test_scores_are_scaled_before_they_round(backend):
    body = "t = Transpose(x)  s = MatMul(x, t)  d = Div(s, eight)  y = Softmax(d)"
    assert run(body, [[300, 0], [0, 0]], backend, eight=8).tolist() == [[1, 0], [0.5, 0.5]]


def test_a_bias_is_added_before_rounding(backend):
    x = np.reshape([2048, 33024, 0.75, 33024], (1, 2, 1, 2))
    y = run("y = Conv(x, w, b)", x, backend, w=np.ones((1, 2, 1, 1)), b=[-2048])
    assert y.ravel().tolist() == [0.75, 64000]


@pytest.mark.parametrize(
    "move",
    [
        "m = Transpose(s)",
        "c = Concat<axis = 0>(s, x)  m, rest = Split(c)",
        "i = Constant<value_ints = [0, 1]>()  m = Gather(s, i)",
        "c = Less(x, s)  m = Where(c, s, x)",
    ],
)
def test_moving_elements_rounds_nothing(move, backend):
    assert run(f"s = Mul(x, x)  {move}  y = Div(m, x)", [1000, 3001], backend).tolist() == [1000, 3000]


def test_an_attribute_keeps_its_own_precision(backend):
    assert run("a = LeakyRelu<alpha = 1e-9>(x)  y = Mul(a, x)", [-40000], backend).tolist() == [
        np.float16(1.6)
    ]


def test_constants_fold_as_they_would_run(backend):
    assert run("s = Mul(c, c)  y = Div(s, x)", [1000], backend, c=1000).tolist() == [1000]


@pytest.mark.parametrize("cast", ["r = Cast<to = 10>(s)", "f = Cast<to = 1>(s)  r = CastLike(f, x)"])
def test_an_explicit_cast_rounds(cast, backend):
    assert run(f"s = Add(x, one)  {cast}  y = Sub(r, x)", [4096, 8], backend, one=1).tolist() == [0, 1]


def test_outputs_round(backend):
    assert run("y = Mul(x, x)", [300, 63], backend).tolist() == [np.inf, 3968]


def test_shapes_follow_the_values_that_run(backend):
    body = "s = Add(x, one)  d = Sub(s, x)  y = NonZero(d)"
    assert run(body, [4096, 8], backend, "int64", one=1).tolist() == [[0, 1]]


def test_bfloat16(backend):
    one, x = (np.array(values, ml_dtypes.bfloat16) for values in (1, [4096, 8]))
    session = session_of("s = Add(x, one)  y = Sub(s, x)", backend, "bfloat16", one=one)
    assert session.run(None, {"x": x})[0].tolist() == [1, 1]


@pytest.mark.parametrize("rows", [1, 100])
def test_weights_stay_narrow(rows, backend):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-2, 3, shape).astype(np.float16) for shape in [(rows, 500), (500, 530)])
    session = session_of("y = MatMul(x, w)", backend, w=weights)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.float32(x) @ np.float32(weights))
    if backend == "cpu":
        product = max(session.profile({"x": x}, 1), key=lambda step: step.flops)
        assert product.bytes < 1.2 * weights.nbytes + rows * 1030 * 4


@pytest.mark.parametrize("length", [3, 5000])
def test_a_branch_reads_unrounded_values(length, backend):
    body = """s = Mul(x, x)  m = ReduceMin<keepdims = 0>(x)  c = Less(zero, m)
        y = If(c) <then_branch = a () => (float16[n] p) { p = Sqrt(s) },
                   else_branch = b () => (float16[n] q) { q = Neg(x) }>"""
    assert run(body, [300] * length, backend, zero=0).tolist() == [300] * length


def test_gradients_do_not_overflow(backend):
    model = onnx_model("g (float16[1] x) => (float16[1] y) { s = Mul(x, x)  y = Sqrt(s) }")
    value, grads = opkiln.value_and_grad(model, output="y", wrt=["x"], backend=backend)(
        {"x": np.float16([300])}
    )
    assert (value.item(), grads["x"].item()) == (300, 1)
