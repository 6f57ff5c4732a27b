"""Opsets 1 to 6, and the files of their time. The built-in suite has the experimental operators."""

import numpy as np
import onnx
import pytest

import opkiln
from harness import assert_same, onnx_model
from opkiln.frontends.onnx import operators, registry  # noqa: F401 (importing `operators` fills the registry)
from single_node import floats, run_node

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, 3, 2, 2)
CHANNELS = floats(1, 2, 3)
BY_CHANNEL = CHANNELS[:, None, None]
MATRIX = np.arange(24, dtype=np.float32).reshape(2, 12)
CONSUMED = {"consumed_inputs": [0]}


def test_every_old_version_takes_every_attribute():
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version <= 6 and schema.name != "Constant":
            operator = registry.find("", schema.name, schema.since_version)
            assert operator, schema.name
            assert set(schema.attributes) - {"consumed_inputs"} <= set(operator.attribute_types), schema.name


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes", "expected"),
    [
        ("Relu", 1, [X], CONSUMED, np.maximum(X, 0)),
        ("Sum", 5, [X, X], CONSUMED, 2 * X),
        ("Clip", 1, [X], {"min": -1.0, **CONSUMED}, np.maximum(X, -1)),
        ("Clip", 6, [[-5, 5]], {"min": 0.0}, np.array([0, 5])),
        ("Dropout", 1, [X], {"is_test": 1, **CONSUMED}, X),
        ("Mul", 1, [X, CHANNELS], {"broadcast": 1, "axis": 1, **CONSUMED}, X * BY_CHANNEL),
        ("Sub", 6, [X, X[0, 0]], {"broadcast": 1}, X - X[0, 0]),
        ("Less", 1, [X, CHANNELS], {"broadcast": 1, "axis": 1}, X < BY_CHANNEL),
        ("PRelu", 1, [X, CHANNELS], CONSUMED, np.where(X < 0, X * BY_CHANNEL, X)),
        ("Selu", 1, [X], {}, np.float32(1.0507) * np.where(X < 0, np.float32(1.6732) * np.expm1(X), X)),
        ("Cast", 1, [X], {"to": "INT32"}, X.astype(np.int32)),
        ("Reshape", 4, [X], {"shape": [0, -1], **CONSUMED}, X.reshape(2, 12)),
        ("Concat", 3, [X, X], {}, np.concatenate([X, X], 1)),
        ("Pad", 1, [MATRIX], {"paddings": [0, 1, 0, 2]}, np.pad(MATRIX, [(0, 0), (1, 2)])),
        ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, np.tile(X, (1, 2, 1, 1))),
        ("Tile", 5, [X, [3], [-1]], {}, np.tile(X, 3)),
        (
            "Gemm",
            1,
            [MATRIX, MATRIX, CHANNELS[:2]],
            {"broadcast": 1, "transB": 1},
            MATRIX @ MATRIX.T + CHANNELS[:2],
        ),
        ("Gemm", 6, [X, MATRIX.T, MATRIX[:, :2]], {}, X.reshape(2, 12) @ MATRIX.T + MATRIX[:, :2]),
        ("Upsample", 1, [X], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        (
            "Upsample",
            6,
            [floats(0, 2).reshape(1, 1, 1, 2)],
            {"height_scale": 1.0, "width_scale": 2.0, "mode": "bilinear"},
            floats(0, 1, 2, 2).reshape(1, 1, 1, 4),
        ),
    ],
)
def test_an_old_version(op_type, opset, inputs, attributes, expected):
    assert_same(run_node(op_type, *inputs, opset=opset, **attributes), expected)


@pytest.mark.parametrize(
    ("opset", "attributes"), [(1, {"consumed_inputs": [0, 0, 0, 1, 1]}), (6, {}), (6, {"spatial": 0})]
)
def test_batch_normalization(opset, attributes):
    y = run_node("BatchNormalization", X, *[CHANNELS] * 4, opset=opset, is_test=1, epsilon=0.5, **attributes)
    assert_same(y, (X - BY_CHANNEL) / np.sqrt(BY_CHANNEL + 0.5) * BY_CHANNEL + BY_CHANNEL)


def test_batch_normalization_in_training():
    y, *_ = run_node("BatchNormalization", X, *[CHANNELS] * 4, opset=6, outputs=5, is_test=0, epsilon=0.5)
    mean, variance = X.mean((0, 2, 3), keepdims=True), X.var((0, 2, 3), keepdims=True)
    assert_same(y, (X - mean) / np.sqrt(variance + 0.5) * BY_CHANNEL + BY_CHANNEL)


def test_split_by_a_second_input():
    first, second = run_node("Split", X, floats(1, 2), opset=1, outputs=2, axis=1)
    assert_same(first, X[:, :1])
    assert_same(second, X[:, 1:])


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_mean_what_they_do_in_opset_7(op_type, gates):
    rng = np.random.default_rng(0)
    inputs = [
        rng.standard_normal(shape, np.float32) for shape in [(3, 2, 4), (1, gates * 2, 4), (1, gates * 2, 2)]
    ]
    old = run_node(op_type, *inputs, opset=1, hidden_size=2, output_sequence=1)
    assert_same(old, run_node(op_type, *inputs, opset=7, hidden_size=2))


@pytest.mark.parametrize("ir_version", [2, 3])
def test_weights_that_are_listed_as_inputs(ir_version):
    text = "g (float[3] x, float[3] w) => (float[3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }"
    model = onnx_model(text, opset=1)
    model.ir_version = ir_version
    if ir_version < 3:
        del model.opset_import[:]
    session = opkiln.InferenceSession(model)
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert_same(session.run(None, {"x": CHANNELS})[0], CHANNELS**2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Cast", [X], {"to": "QUAD"}, "unknown element type 'QUAD'"),
        ("Add", [X, X[0]], {"broadcast": 1, "axis": 2}, "rank 3 does not fit into rank 4 from axis 2"),
        ("Upsample", [MATRIX], {"height_scale": 2.0, "width_scale": 2.0}, "must have rank 4"),
        ("Crop", [X], {"border": [1, 1]}, "left, top, right and bottom"),
        ("Crop", [X], {"border": [2, 0, 1, 0]}, "do not fit axis 3"),
    ],
)
def test_errors(op_type, inputs, attributes, message):
    with pytest.raises(opkiln.OpkilnError, match=message):
        run_node(op_type, *inputs, opset=1, **attributes)
