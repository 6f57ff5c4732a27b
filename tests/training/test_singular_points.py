"""Gradients at zeros, ties and masked infinities. Expected values are PyTorch's, unless a case says not."""

from math import inf, nan

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opkiln
from harness import BACKENDS, onnx_model

CONSTANTS = """float zero = {0}, float one = {1}, float half = {0.5}, float three = {3},
    float third = {0.33333334}, int64[1] last = {-1},
    int64 first = {0}, int64 second = {1}, int64[2] labels = {1, -100}"""
PAIR = "a = Gather(x, first)\n b = Gather(x, second)\n"
SAFE_SOFTMAX = "p = Softmax(x)\n bad = IsNaN(p)\n q = Where(bad, zero, p)\n y = Mul(q, q)"
SELU = 1.050701

CASES = {
    "relu": ("y = Relu(x)", [-1, 0, 1], [0, 0, 1]),
    "abs": ("y = Abs(x)", [-1, 0, 1], [-1, 0, 1]),
    "hardtanh": ("y = Clip(x, zero, one)", [0, 0.5, 1], [0, 1, 0]),
    "leaky relu": ("y = LeakyRelu <alpha = 0.25> (x)", [-1, 0, 1], [0.25, 0.25, 1]),
    "prelu": ("y = PRelu(x, half)", [-1, 0, 1], [0.5, 0.5, 1]),
    "elu": ("y = Elu <alpha = 0.5> (x)", [-inf, 0, 200, inf], [0, 0.5, 1, 1]),
    "selu": ("y = Selu(x)", [-200, 0, 200], [0, 1.758099, SELU]),
    "celu": ("y = Celu <alpha = 0.1> (x)", [-200, 0, 20], [0, 1, 1]),
    "softplus": ("y = Softplus(x)", [-inf, -200, 0, 200, inf], [0, 0, 0.5, 1, 1]),
    "mish": ("y = Mish(x)", [-200, 0, 200], [0, 0.6, 1]),
    "gelu": ("y = Gelu(x)", [-1e20, 0, 1e20], [0, 0.5, 1]),
    "gelu by tanh": ('y = Gelu <approximate = "tanh"> (x)', [-1e15, 0, 1e15], [0, 0.5, 1]),
    "sigmoid": ("y = Sigmoid(x)", [-inf, 0, inf], [0, 0.25, 0]),
    "hard swish": ("y = HardSwish(x)", [-3, 0, 3], [0, 0.5, 1]),
    "log-sigmoid": ("s = Sigmoid(x)\n y = Log(s)", [-200, -95, 0, 200], [1, 1, 0.5, 0]),
    "atan2": (PAIR + "q = Div(a, b)\n y = Atan(q)", [[2, 1], [0, 1]], [[0, 0.5], [-0.5, -0.5]]),
    "division by infinity": (PAIR + "y = Div(a, b)", [[2], [inf]], [[0], [0]]),
    "power": (
        PAIR + "y = Pow(a, b)",
        [[0, 0, 0, 0, -2], [0, 1, 2, -1, 3]],
        [[0, 1, 0, -inf, 12], [0, 0, 0, -inf, nan]],
    ),
    "maximum": (PAIR + "y = Max(a, b)", [[1, 1, nan], [1, 2, 0]], [[0.5, 0, 1], [0.5, 1, 1]]),
    "amax": ("y = ReduceMax(x, last)", [[2, 2, 1], [-inf] * 3], [[0.5, 0.5, 0], [1 / 3] * 3]),
    "max pool": (
        "y = MaxPool <kernel_shape = [3], pads = [1, 1]> (x)",
        [[[-inf, -inf, 1, 1]]],
        [[[1, 0, 3, 0]]],
    ),
    "product": ("y = ReduceProd(x, last)", [[2, 0, 3], [0, 2, 0]], [[0, 6, 0], [0, 0, 0]]),
    "norm": ("y = ReduceL2(x, last)", [[0, 0], [1e-30, 0], [3, 4]], [[0, 0], [0, 0], [0.6, 0.8]]),
    "3-norm": (
        "a = Abs(x)\n p = Pow(a, three)\n s = ReduceSum(p, last)\n y = Pow(s, third)",
        [[0, 0], [-2, 0]],
        [[0, 0], [-1, 0]],
    ),
    "deviation": (
        "m = ReduceMean(x, last)\n d = Sub(x, m)\n s = Mul(d, d)\n v = ReduceMean(s, last)\n y = Sqrt(v)",
        [[5, 5], [0, 2]],
        [[0, 0], [-0.5, 0.5]],
    ),
    "2-norm pool": ("y = LpPool <kernel_shape = [2]> (x)", [[[0, 0, 2]]], [[[0, 0, 1]]]),
    "3-norm pool": ("y = GlobalLpPool <p = 3> (x)", [[[0, 0]]], [[[0, 0]]]),
    # ONNX divides a zero vector by 1, where PyTorch divides by its epsilon.
    "unit vector": ("y = LpNormalization(x)", [[0, 0], [2, 0]], [[1, 1], [0, 0.5]]),
    "log-sum-exp": ("y = ReduceLogSumExp(x, last)", [[-inf, 200, 200]], [[0, 0.5, 0.5]]),
    "cross-entropy": (
        "y = SoftmaxCrossEntropyLoss <ignore_index = -100> (x, labels)",
        [[-inf, 1, 1], [-inf, 0, 5]],
        [[0, -0.5, 0.5], [0, 0, 0]],
    ),
    "masked row": (SAFE_SOFTMAX, [[-inf, -inf], [0, np.log(3)]], [[0, 0], [-0.1875, 0.1875]]),
    # What is not finite for a reason stays so.
    "spoilt row": (SAFE_SOFTMAX, [[nan, 0], [inf, 0]], [[nan, nan], [nan, nan]]),
    "masked row that is used": ("y = Softmax(x)", [[-inf, -inf]], [[nan, nan]]),
    "root": ("y = Sqrt(x)", [-1, 0, 4], [nan, inf, 0.25]),
    "root as a power": ("y = Pow(x, half)", [-1, 0, 4], [nan, inf, 0.25]),
    "norm of NaN": ("y = ReduceL2(x, last)", [nan, 1], [nan, nan]),
    "overflow": ("y = Exp(x)", [200, nan], [inf, nan]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_at_a_singular_point(name, backend):
    nodes, point, expected = CASES[name]
    model = onnx_model(f"g (float[] x) => (float[] y) <{CONSTANTS}> {{ {nodes} }}")
    _, grads = opkiln.value_and_grad(model, wrt=["x"], backend=backend)({"x": np.float32(point)})
    np.testing.assert_allclose(grads["x"], expected, rtol=1e-5, atol=1e-7)


WRITTEN_OUT = """turned = Transpose <perm = [0, 1, 3, 2]> (h)
    scores = MatMul(h, turned)
    masked = Add(scores, mask)
    p = Softmax(masked)
    bad = IsNaN(p)
    weights = Where(bad, zero, p)
    y = MatMul(weights, h)"""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("attention", [WRITTEN_OUT, "y = Attention <scale = 1.0> (h, h, h, mask)"])
def test_left_padding_changes_no_step(attention, precision, backend):
    text = f"""g (float[1, 1, n, 2] x, float[n, n] mask) => (float[1, 1, n, 2] y)
        <float[2, 2] w = {{1, 0.5, -0.5, 1}}, float zero = {{0}}> {{ h = MatMul(x, w)\n {attention} }}"""
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 1, 5, 2)).astype(np.float32)
    mask = np.where(np.tri(5, dtype=bool) & (np.arange(5) >= 2), 0, -inf).astype(np.float32)
    loss, optimizer = opkiln.losses.MSE(reduction="sum"), opkiln.optim.SGD(0.1)
    weights = []
    for start in (0, 2):
        trainer = opkiln.Trainer(onnx_model(text, 23), loss, optimizer, precision=precision, backend=backend)
        trainer.step({"x": x[:, :, start:], "mask": mask[start:, start:]}, np.zeros_like(x[:, :, start:]))
        assert trainer.progress.steps == 1
        weights.append(trainer.weights["w"])
    np.testing.assert_allclose(*weights, atol=1e-6)


@pytest.mark.parametrize("operator", ["Transpose", "Neg"])
def test_no_walk_recurses_on_a_long_chain(operator):
    """The chain stands between the weight and its use, and again between the softmax and the loss."""
    length = 1500

    def chain(name):
        return [helper.make_node(operator, [f"{name}{i}"], [f"{name}{i + 1}"]) for i in range(length)]

    model = onnx_model("g (float[2, 2] x) => (float[2, 2] y) { y = Identity(x) }")
    del model.graph.node[:]
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((2, 2), np.float32), "w0"))
    model.graph.node.extend(
        [
            *chain("w"),
            helper.make_node("MatMul", ["x", f"w{length}"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["p0"]),
            *chain("p"),
            helper.make_node("Identity", [f"p{length}"], ["y"]),
        ]
    )
    trainer = opkiln.Trainer(model, optimizer=opkiln.optim.SGD(1), trainable=["w0"], backend="reference")
    assert trainer.step({"x": np.eye(2, dtype=np.float32)}, [0, 1]) == pytest.approx(np.log(2))
    assert (np.sign(trainer.weights["w0"]) == [[1, -1], [-1, 1]]).all()
