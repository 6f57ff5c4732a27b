"""Building models, the rules that they must keep, and control flow."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import opkiln
from harness import BACKENDS
from nnapi.building import BOOLS, BYTES, FLOATS, INTS, Declared, call, constant, single
from opkiln import InputError, ModelError, ResourceError, UnsupportedError
from opkiln.graph import Builder
from opkiln.nnapi import Model

F, B = Declared(FLOATS), Declared(BYTES, (), 0.5)
ONE = Declared(FLOATS, (1,))


def chain(operations, inputs=(0,), outputs=(2,)):
    model = Model()
    for _ in range(3):
        model.add_operand(*ONE)
    for name, source, result in operations:
        model.add_operation(name, [source], [result])
    model.identify_inputs_and_outputs(inputs, outputs)
    return model


def test_operations_run_in_any_order_and_a_session_keeps_its_own_copy():
    model = chain([("NEG", 1, 2), ("SQRT", 0, 1)])
    session = opkiln.InferenceSession(model, backend="reference")
    model.set_operand_value(1, [5])
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each.run(["operand2", "operand1"], {"operand0": np.float32([9])}) == [-3, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_none_omits_only_an_optional_input(backend):
    session = opkiln.InferenceSession(single("TRANSPOSE", [F, Declared(INTS)], F), backend=backend)
    x = np.zeros((2, 3), np.float32)
    assert [call(session, x, order)[0].shape for order in (None, np.int32([0, 1]))] == [(3, 2), (2, 3)]
    with pytest.raises(InputError, match=r"\(input, operand 0\) is fed None"):
        call(session, None, None)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m.add_operand("TENSOR_FLOAT"), "no type"),
        (lambda m: m.add_operand("INT32", [2]), "is a scalar"),
        (lambda m: m.add_operand(FLOATS, [-1]), "dims must lie"),
        (lambda m: m.add_operand(FLOATS, [1], 0.5), "must have scale 0"),
        (lambda m: m.add_operand(BYTES, [1]), "positive, finite scale"),
        (lambda m: m.add_operand(BYTES, [1], 1, 256), "zero point in 0..255"),
        (lambda m: m.set_operand_value(0, [1, 2]), r"shape \[2\]; expected \[1\]"),
        (lambda m: m.set_operand_value(m.add_operand("INT32"), 1.5), "cannot hold 1.5"),
        (lambda m: m.set_operand_value(0, Model()), "cannot be set to a Model"),
        (lambda m: m.set_operand_channel_quant(0, [1], 0), "only a TENSOR_QUANT8_SYMM_PER_CHANNEL"),
        (lambda m: m.add_operation("NEG", [7], [1]), "no operand 7"),
        (lambda m: (constant(m, m), m.finish()), "cannot refer to itself"),
    ],
)
def test_bad_calls(act, message):
    with pytest.raises(ModelError, match=message):
        act(chain([]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (chain([("NEG", 0, 1)]), "no operation writes the model's output 0"),
        (chain([("NEG", 1, 2)]), r"\(operand 1\) has no value"),
        (chain([("NEG", 1, 2), ("ABS", 2, 1)]), "depends on itself"),
        (chain([("NEG", 0, 2), ("ABS", 0, 2)]), "also written by operation 0"),
        (chain([("NEG", 0, 2)], inputs=[0, 2]), "both the model's input 1 and"),
        (single("ADD", [F, F], F), r"operation 0 \(ADD\): has 2 inputs; expected 3"),
        (single("ADD", [F, B, 0], F), r"input 1 \(b, operand 1\) is a TENSOR_QUANT8_ASYMM; expected"),
        (single("ADD", [F, None, 0], F), "is not optional"),
        (single("RELU", [Declared(FLOATS, (1,) * 5)], F), "has rank 5; expected 0 to 4"),
        (single("RELU", [B], Declared(BYTES, (), 0.25)), "has scale 0.25 and zero point 0; expected 0.5"),
        (single("TANH", [B], B), "expected 0.0078125 and 128"),
        (single("FULLY_CONNECTED", [B, B, Declared(INTS, (), 0.5), 0], B), "bias.* gives 0.25"),
        (single("IF", [Declared(BOOLS), *[single("NEG", [ONE], ONE)] * 2, B], F), "branch's input 0 is a"),
    ],
)
def test_invalid_models(model, message):
    with pytest.raises(ModelError, match=message):
        opkiln.InferenceSession(model)


def test_a_declared_shape_is_checked():
    session = opkiln.InferenceSession(single("NEG", [ONE], Declared(FLOATS, (2,))), backend="reference")
    with pytest.raises(ModelError, match=r"has shape \[1\], but is declared as \[2\]"):
        call(session, np.float32([1]))


def test_an_unknown_operation_is_named():
    with pytest.raises(UnsupportedError, match="OEM_OPERATION"):
        opkiln.InferenceSession(single("OEM_OPERATION", [F], F))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_ends_by_its_condition_or_its_time_limit(backend):
    condition, body = single("GREATER", [ONE, ONE], Declared(BOOLS, (1,))), single("SUB", [ONE, ONE, 0], ONE)
    model = single("WHILE", [condition, body, ONE, ONE], ONE)
    assert call(opkiln.InferenceSession(model, backend=backend), np.float32([10]), np.float32([3])) == [1]
    model.set_loop_timeout(0.05)
    with pytest.raises(ResourceError, match=r"time limit of 0\.05 s"):
        call(opkiln.InferenceSession(model, backend=backend), np.float32([10]), np.float32([0]))


def test_a_chain_longer_than_the_stack_is_lowered():
    model, length = opkiln.nnapi.Model(), 2 * sys.getrecursionlimit()
    links = [model.add_operand(FLOATS, [3]) for _ in range(length + 1)]
    for link in reversed(range(length)):
        model.add_operation("NEG", [links[link]], [links[link + 1]])
    model.identify_inputs_and_outputs(links[:1], links[-1:])
    finished = model.finish()
    with Builder() as builder:
        (last,) = finished.lower({"operand0": builder.input(np.ones(3, np.float32))}, [f"operand{length}"])
    assert last.shape == (3,)


def test_nesting_is_limited_even_if_the_innermost_models_are_met_first():
    models = []
    for _ in range(40):
        model = single("NEG", [Declared(FLOATS, (3,))], Declared(FLOATS, (3,)))
        for inner in models:
            constant(model, inner)
        models.append(model)
    with pytest.raises(opkiln.ModelError, match="nest at most 32 deep"):
        models[-1].finish()


def test_onnx_is_not_imported():
    script = """import sys, opkiln
m = opkiln.nnapi.Model()
x, y = (m.add_operand("TENSOR_FLOAT32", [1]) for _ in "xy")
m.add_operation("NEG", [x], [y])
m.identify_inputs_and_outputs([x], [y])
opkiln.InferenceSession(m, backend="reference").run(None, {"operand0": [1]})
assert "onnx" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
