"""Local functions, the standard's own function bodies, and operators that users register."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import opkiln
from harness import BACKENDS, assert_same, onnx_model
from opkiln.frontends.onnx import registry
from opkiln.host import custom

X = np.array([[1, -2], [3, -4]], np.float32)


def model(nodes, *functions, opset=21):
    imports = f'opset_import: ["": {opset}, "my": 1]'
    defined = "".join(f'<domain: "my", {imports}> {function}' for function in functions)
    return onnx.parser.parse_model(
        f"<ir_version: 10, {imports}> g (float[n, 2] x) => (y) {{ {nodes} }} {defined}"
    )


def run(model, backend="reference", x=X):
    return opkiln.InferenceSession(model, backend=backend).run(None, {"x": x})[0]


def test_attribute_references_and_defaults():
    leak = "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    outer = "Outer <s> (a) => (b) { b = my.Leak <slope: float = @s> (a) }"
    assert_same(run(model("y = my.Outer <s = 2.0> (x)", leak, outer)), np.where(X < 0, 2 * X, X))
    assert_same(run(model("y = my.Outer(x)", leak, outer)), np.where(X < 0, X / 2, X))


def test_omitted_inputs_and_references_reach_subgraphs():
    limit = """Limit <top> (a, low) => (unused, b) {
        unused = Neg(a)
        always = Constant <value = bool {1}> ()
        b = If (always) <else_branch = e () => (c) { c = Neg(a) }, then_branch = t () => (c) {
            high = Constant <value_float: float = @top> ()
            c = Clip(a, low, high)
        }>
    }"""
    assert_same(run(model('"", y = my.Limit <top = 2.0> (x)', limit)), np.minimum(X, 2))


def test_overloads_and_own_opsets():
    both = model(
        "y = my.F(x)", "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Unsqueeze <axes = [0]> (a) }"
    )
    both.functions[1].overload, both.functions[1].opset_import[0].version = "old", 11
    assert_same(run(both), -X)
    both.graph.node[0].overload = "old"
    assert_same(run(both), X[None])


def test_errors_inside_a_function():
    assert opkiln.describe(model("y = my.F(x)", "F (a) => (b) { b = Frob(a) }")).unsupported == ["Frob"]
    with pytest.raises(opkiln.ModelError, match="Softmax 'y/b'"):
        run(model("y = my.F(x)", "F (a) => (b) { b = Softmax <axis = 5> (a) }"))
    with pytest.raises(opkiln.ModelError, match="recursive"):
        run(model("y = my.F(x)", "F (a) => (b) { b = my.G(a) }", "G (a) => (b) { b = my.F(a) }"))


@pytest.mark.parametrize(("levels", "cause"), [(25, "too many nodes"), (2000, "too deeply")])
def test_functions_that_expand_beyond_the_limits(levels, cause):
    doubling = [f"F{i} (a) => (c) {{ b = my.F{i + 1}(a) c = my.F{i + 1}(b) }}" for i in range(levels)]
    with pytest.raises(opkiln.ModelError, match=cause):
        opkiln.InferenceSession(model("y = my.F0(x)", *doubling, f"F{levels} (a) => (b) {{ b = Neg(a) }}"))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Selu(x)",
        "y = Elu <alpha = 2.0> (x)",
        'y = Gelu <approximate = "tanh"> (x)',
        "y = LogSoftmax <axis = 0> (x)",
        'top = Constant <value_float = 2.0> () y = Clip(x, "", top)',
        "g = Constant <value_floats = [1.0, 2.0]> () y = LayerNormalization(x, g)",
    ],
)
def test_an_operator_without_a_lowering_runs_from_its_definition(nodes, monkeypatch):
    source = model(nodes)
    expected = run(source)
    monkeypatch.delitem(registry.OPERATORS, ("", source.graph.node[-1].op_type))
    assert_same(run(source), expected)


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    return opkiln.register_operator


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_operator(register, backend):
    @register("Above", domain="my")
    def above(x, omitted, scale, *, threshold=0.0):
        assert omitted is None
        return x[x > threshold], scale.sum()

    source = model('a, b = my.Above <threshold = 2.0> (x, "", x) y = Mul(a, b)')
    session = opkiln.InferenceSession(source, backend=backend)
    for x in (X, X * 3, X[:1]):
        assert_same(session.run(None, {"x": x})[0], x[x > 2] * x.sum())


def test_a_custom_operator_replaces_a_standard_one_and_cannot_change_its_input(register):
    register("Neg")(lambda x: x + 1)
    register("Abs")(lambda x: np.abs(x, out=x))
    assert_same(run(onnx_model("g (float[2, 2] x) => (y) { y = Neg(x) }")), X + 1)
    with pytest.raises(opkiln.OpkilnError, match=r"Abs 'y'.*read-only"):
        run(model("y = Abs(x)"))
    with pytest.raises(opkiln.ModelError, match="does not fit the registered function"):
        run(model("y = Neg <by = 2> (x)"))


def test_registering_does_not_import_onnx():
    script = "import opkiln, sys; opkiln.register_operator('F')(abs); sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
