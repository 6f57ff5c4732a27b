"""A plan is plain data: saved, it runs in a process that has no compiler, with the same bits and errors."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opkiln
from harness import onnx_model, program, random_array
from opkiln import ops, records
from opkiln.backends.cpu.runtime import plan_file
from opkiln.errors import GuardFailed
from opkiln.host import registry

RNG = np.random.default_rng(0)
TRANSFORMER = """g (int64[batch, length] ids) => (float[batch, length, 32] y)
    <int64[4] heads = {0, 0, 4, 8}, int64[3] joined = {0, 0, 32}, float scale = {0.35}> {
    x = Gather(embeddings, ids)
    q = MatMul(x, wq)  split = Reshape(q, heads)
    queries = Transpose<perm = [0, 2, 1, 3]>(split)  keys = Transpose<perm = [0, 2, 3, 1]>(split)
    scores = MatMul(queries, keys)  scaled = Mul(scores, scale)  weights = Softmax(scaled)
    mixed = MatMul(weights, queries)  rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
    merged = Reshape(rows, joined)
    residual = Add(merged, x)  normal = LayerNormalization(residual, gain)
    hidden = MatMul(normal, wq)  y = Gelu(hidden)
}"""
CNN = """g (float[batch, 3, height, width] x, int64[1] class) => (float[batch, 1] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, second)
    d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)  e = GlobalAveragePool(d)  f = Flatten(e)
    y = Gather<axis = 1>(f, class)
}"""
LOOP_AND_HOST = """g (int64[n] x, int64 trips, int64 place)
    => (int64[1, m] found, int64[k] item, int64[l] grown, string[n] text) {
    halved = Loop(trips, , x) <body = b (int64 i, bool go, int64[n] p) => (bool on, int64[n] q) {
        on = Identity(go)  two = Constant<value_int = 2>()  q = Div(p, two) }>
    found = NonZero(halved)
    items = SequenceConstruct(x, halved)  item = SequenceAt(items, place)
    grown = Loop(trips, , x) <body = c (int64 j, bool more, int64[a] r) => (bool again, int64[b] s) {
        again = Identity(more)  s = Concat<axis = 0>(r, x) }>
    text = Cast<to = 8>(x)
}"""


def ints(*values):
    return [np.array(x) for x in values]


CASES = {
    "transformer": (
        TRANSFORMER,
        {"embeddings": (50, 32), "wq": (32, 32), "gain": (32,)},
        [[RNG.integers(0, 50, (2, 9))], [RNG.integers(0, 50, (3, 70))], ints([[1, 77], [2, 3]])],
    ),
    "cnn": (
        CNN,
        {"first": (32, 3, 3, 3), "second": (32, 32, 3, 3)},
        [
            [random_array(RNG, (1, 3, 24, 24)), np.array([5])],
            [random_array(RNG, (2, 3, 17, 40)), np.array([0])],
            [random_array(RNG, (1, 3, 8, 8)), np.array([32])],
        ],
    ),
    "loop and host steps": (
        LOOP_AND_HOST,
        {},
        [ints([9, 1, 40], 2, 0), ints([3, 80, 0, 17, 64], 4, 1), ints([9, 1, 40], 2, 5)],
    ),
}
RUN_SAVED = """
import pickle, sys
from pathlib import Path
from opkiln.backends.cpu.runtime import plan_file

run, outcomes = plan_file.load(Path(sys.argv[1])), []
for arguments in pickle.load(sys.stdin.buffer):
    try:
        outcomes.append(run(arguments))
    except Exception as error:
        outcomes.append(repr(error))
pickle.dump((outcomes, list(sys.modules)), sys.stdout.buffer)
"""
COMPILER = (
    *("onnx", "opkiln.frontends", "opkiln.passes", "opkiln.graph", "opkiln.ops", "opkiln.session"),
    *(
        f"opkiln.backends.cpu.{part}"
        for part in ("assembly", "kernels", "lowering", "microkernels", "codegen")
    ),
)


def outcome(session, feeds):
    try:
        return session.run(None, feeds)
    except opkiln.OpkilnError as error:
        return repr(error)


@pytest.mark.parametrize("kind", CASES)
def test_a_saved_plan_runs_without_the_compiler(kind, tmp_path, monkeypatch):
    text, weights, calls = CASES[kind]
    model = onnx_model(text)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random_array(RNG, shape) / 4, name))
    session = opkiln.InferenceSession(model, opkiln.SessionOptions(2))
    feeds = [dict(zip((x.name for x in session.get_inputs()), call, strict=True)) for call in calls]
    expected = [outcome(session, each) for each in feeds]
    assert expected[-1].startswith("InputError")
    plan_file.save(tmp_path / "plans", session._request(None, feeds[0]).program.plans)

    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "empty"))
    output = subprocess.check_output(
        [sys.executable, "-c", RUN_SAVED, tmp_path / "plans"], input=pickle.dumps(calls)
    )
    actual, modules = pickle.loads(output)
    assert not [name for name in modules if name.startswith(COMPILER)]
    assert actual[-1] == expected[-1]
    for results, wanted in zip(actual[:-1], expected[:-1], strict=True):
        for got, right in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got, right, strict=True)


def test_a_primitive_without_a_kernel_is_saved_by_name(tmp_path):
    def build(x, words):
        return ops.argsort(x), ops.flatten(ops.tile(words, [x.shape[0], 1]))

    run, x, words = program(build, [None, None], "cpu"), np.float32([3, 1, 2]), np.array([["a", "b"]], object)
    run([x, words])
    plan_file.save(tmp_path / "plans", run.plans)
    loaded = plan_file.load(tmp_path / "plans")
    assert [y.tolist() for y in loaded([x[:2], words])] == [[1, 0], ["a", "b", "a", "b"]]
    with pytest.raises(GuardFailed):
        loaded([x.astype(np.float64), words])


def test_a_python_function_cannot_be_saved(tmp_path):
    run = program(lambda x: ops.host("double", lambda x: [2 * x], x), [None], "cpu")
    assert run([np.ones(1)])[0] == 2
    with pytest.raises(opkiln.UnsupportedError, match="not plain data"):
        plan_file.save(tmp_path / "plans", run.plans)
    assert registry.python_function.name == run.plans[0][1].graph.nodes[-1].op.operator


def test_a_damaged_file_and_another_processor_are_refused(tmp_path):
    run, path = program(ops.exp, [None], "cpu"), tmp_path / "plans"
    run([np.ones(1)])
    plan_file.save(path, run.plans)
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:-500], whole[:-300] + b"?" + whole[-299:]):
        path.write_bytes(damaged)
        with pytest.raises(opkiln.ModelError, match="cannot read the plans"):
            plan_file.load(path)
    bound = run.plans[0][1]
    bound.data = dataclasses.replace(bound.data, features=frozenset({"crystal-ball"}))
    plan_file.save(path, run.plans)
    with pytest.raises(opkiln.UnsupportedError, match="crystal-ball"):
        plan_file.load(path)


def test_plain_data_comes_back_as_it_was():
    data = {
        (1, "a"): [None, -0.0, 1 << 70, b"\0", np.dtype("bfloat16"), np.float16(3), {2}],
        "b": float("inf"),
    }
    arrays = {}
    assert repr(records.decode(records.encode(data, arrays), arrays)) == repr(data)
