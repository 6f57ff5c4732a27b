"""Attributes that no schema defines, and those of the wrong type."""

import numpy as np
import pytest

import opkiln
from against_onnxruntime import ort, peer_results
from harness import assert_same, onnx_model

FEEDS = {"x": np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)}


def model_of(nodes, opset):
    return onnx_model(f"g (float[1, 2, 2, 2] x) => (y) <float[2] gain = {{1, 2}}> {{ {nodes} }}", opset)


@pytest.mark.parametrize(
    ("nodes", "opset", "named"),
    [
        ("y = LayerNormalization <junk = 1> (x, gain)", 17, "LayerNormalization 'y'.*'junk'"),
        (
            "h = LayerNormalization <junk = 1> (x, gain) y = LayerNormalization <junk = 2> (h, gain)",
            17,
            "'h'",
        ),
        ("y = SimplifiedLayerNormalization <junk = 1> (x, gain)", 17, "'junk'"),
        ("y = Affine <alpha = 2.0, beta = 1.0, junk = 1> (x)", 8, "'junk'"),
        ("y = Constant <value = float {1}, junk = 1> ()", 21, "'junk'"),
        ('y = MaxPool <kernel_shape = [2, 2], __source = "model.py"> (x)', 21, "'__source'"),
        ("y = com.microsoft.Gelu <__line = 3> (x)", 21, "'__line'"),
    ],
)
def test_where_onnxruntime_ignores_it_there_is_one_warning(nodes, opset, named):
    model = model_of(nodes, opset)
    with pytest.warns(UserWarning, match=named) as caught:
        (y,) = opkiln.InferenceSession(model).run(None, FEEDS)
    assert len(caught) == 1
    assert_same(y, peer_results(model, FEEDS)[0])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu <junk = 1> (x)",
        "y = MaxPool <kernel_shape = [2, 2], junk = 1> (x)",
        "y = com.microsoft.Gelu <junk = 1> (x)",
        "y = com.microsoft.FusedConv <junk = 1> (x, x)",
    ],
)
def test_where_onnxruntime_refuses_it_so_do_we(nodes):
    model = model_of(nodes, 21)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidGraph, match="junk"):
        peer_results(model, FEEDS)
    with pytest.raises(opkiln.UnsupportedError, match="'y': attribute 'junk' is not supported"):
        opkiln.InferenceSession(model).run(None, FEEDS)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('y = com.microsoft.QuickGelu <alpha = "big"> (x)', "'alpha' must be of type float"),
        ("y = com.microsoft.FusedConv <strides = 2> (x, x)", "'strides' must be a list of int"),
        ('y = Concat <axis = 0> (x, "", x)', r"input 1 \(parts\) is missing"),
        ("y = MaxPool <kernel_shape = [2, 2], pads = [1]> (x)", "pads must hold 4 numbers"),
    ],
)
def test_a_node_is_checked_against_the_operators_signature(nodes, message):
    with pytest.raises(opkiln.ModelError, match=message):
        opkiln.InferenceSession(model_of(nodes, 21)).run(None, FEEDS)
