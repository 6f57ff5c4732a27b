"""If, Loop, Scan, sequences and optionals, beyond the standard's node tests."""

from functools import partial

import numpy as np
import pytest

import opkiln
from harness import BACKENDS, assert_same, onnx_session

X = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture(params=BACKENDS)
def session(request):
    return partial(onnx_session, backend=request.param)


def test_a_branch_on_data_reads_outer_values(session):
    model = session("""g (float[n] x) => (y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        y = If (positive) <then_branch = t () => (a) { a = Mul(x, total) }, else_branch = e () => (total) {}>
    }""")
    for x in (np.ones(300, np.float32), -np.ones(400, np.float32), X[0]):
        assert_same(model.run(None, {"x": x})[0], x * x.sum() if x.sum() > 0 else np.asarray(x.sum()))


@pytest.mark.parametrize("update", ["Add(v, v)", "Concat <axis = 0> (v, v)"])
@pytest.mark.parametrize("order", [(0, 3), (3, 0)])
def test_a_loop_that_makes_no_pass(session, update, order):
    model = session(f"""g (int64 trips, int32[2] x) => (last, rows) {{
        last, rows = Loop (trips, "", x) <body = b (i, c, v) => (c, w, x) {{ w = {update} }}>
    }}""")
    x = np.array([1, 2], np.int32)
    for trips in order:
        last, rows = model.run(None, {"trips": np.array(trips), "x": x})
        assert_same(last, x * 2**trips if update.startswith("Add") else np.tile(x, 2**trips))
        assert_same(rows, np.tile(x, (trips, 1)))


def test_a_while_loop(session):
    model = session("""g (float x) => (last, counts) <float limit = {100}> {
        start = Less(x, limit)
        last, counts = Loop ("", start, x) <body = b (int64[1] i, bool[1] c, v) => (d, w, i) {
            w = Add(v, v)
            d = Less(w, limit)
        }>
    }""")
    for x, passes in ((200, 0), (1, 7), (30, 2)):
        last, counts = model.run(None, {"x": np.float32(x)})
        assert last == x * 2**passes
        assert_same(counts, np.arange(passes)[:, None])


RUNNING_SUM = "body = b (s, v) => (t, t) { t = Add(s, v) }, num_scan_inputs = 1"


def test_scan_with_axes_and_directions(session):
    model = session(f"""g (float[2, n] x) => (total, sums) <float[2] zero = {{0, 0}}> {{
        total, sums = Scan (zero, x) <{RUNNING_SUM}, scan_input_axes = [-1], scan_output_axes = [1],
            scan_input_directions = [1], scan_output_directions = [1]>
    }}""")
    for x in (X.T, X.T[:, :0], X.T[:, :1]):
        total, sums = model.run(None, {"x": x})
        assert_same(total, x.sum(1))
        assert_same(sums, x[:, ::-1].cumsum(1)[:, ::-1])


def test_scan_8_pads_short_sequences(session):
    nodes = f"total, sums = Scan (lengths, zero, x) <{RUNNING_SUM}, directions = [1]>"
    model = session(
        f"g (int64[2] lengths, float[2, 3] x) => (total, sums) <float[2] zero = {{0, 0}}> {{ {nodes} }}", 8
    )
    total, sums = model.run(None, {"lengths": np.array([2, 3]), "x": X.reshape(4, 3)[:2]})
    assert (total.tolist(), sums.tolist()) == ([1, 12], [[1, 1, 0], [5, 9, 12]])


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("s = SplitToSequence <keepdims = 0> (x) y = SequenceAt(s, last)", lambda x: x[-1]),
        ("s = SplitToSequence(x, four) y = SequenceAt(s, last)", lambda x: x[4:]),
        ("s = SplitToSequence <axis = 1> (x) y = SequenceAt(s, last)", lambda x: x[:, 1:]),
        (
            """shape = Shape(x) n = Gather(shape, zero) half = Sub(n, two)
            s = SplitToSequence(x, half) y = SequenceAt(s, zero)""",
            lambda x: x[:-2],
        ),
        ("s = SplitToSequence(x, four) y = SequenceLength(s)", lambda x: np.array(2)),
        (
            """s = SequenceEmpty() t = SequenceInsert(s, x) m = Neg(x) u = SequenceInsert(t, m, last)
            y = ConcatFromSequence <axis = -1, new_axis = 1> (u)""",
            lambda x: np.stack([-x, x], -1),
        ),
    ],
)
def test_chunk_unbind_and_stack_need_no_host_step(nodes, expected):
    numbers = "int64 last = {-1}, int64 zero = {0}, int64 two = {2}, int64 four = {4}"
    model = onnx_session(f"g (float[n, 2] x) => (y) <{numbers}> {{ {nodes} }}")
    for x in (X, X[:5]):
        assert_same(model.run(None, {"x": x})[0], expected(x))
    assert "host:" not in model.explain({"x": X})


def test_a_loop_fills_a_sequence(session):
    model = session("""g (float[n, 2] x) => (seq(float) made, y) {
        rows = SplitToSequence <keepdims = 0> (x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        made = Loop (count, "", empty) <body = b (i, c, s) => (c, t) {
            row = SequenceAt(rows, i)
            square = Mul(row, row)
            t = SequenceInsert(s, square)
        }>
        y = ConcatFromSequence <axis = 0> (made)
    }""")
    for x in (X, X[:1]):
        made, y = model.run(None, {"x": x})
        assert_same(np.stack(made), x * x)
        assert_same(y, (x * x).ravel())


def test_a_position_out_of_range(session):
    model = session("g (seq(float[n, 2]) s, int64 at) => (y) { y = SequenceAt(s, at) }")
    for at in (2, -3):
        with pytest.raises(opkiln.InputError, match=f"SequenceAt 'y': position {at} is out of range"):
            model.run(None, {"s": [X, X[:1]], "at": np.array(at)})
        assert_same(model.run(None, {"s": [X, X[:1]], "at": np.array(-1)})[0], X[:1])


def test_optionals(session):
    model = session("""g (optional(float[6, 2]) x) => (y) {
        given = OptionalHasElement(x)
        y = If (given) <
            then_branch = t () => (b) { a = OptionalGetElement(x) b = Neg(a) },
            else_branch = e () => (b) { b = Optional <type: type_proto = float[6, 2]> () }>
    }""")
    for _ in range(2):
        assert model.run(None, {"x": None}) == model.run(None, {}) == [None]
        assert_same(model.run(None, {"x": X})[0], -X)


def test_a_loop_reads_a_listed_sequence_from_outside_natively():
    model = onnx_session("""g (float[2] x, int64 n) => (float[2] y) {
        z = Neg(x)  items = SequenceConstruct(x, z)
        y = Loop(n, , x) <body = b (int64 i, bool go, float[2] p) => (bool on, float[2] q) {
            on = Identity(go)  last = Constant<value_int = 1>()
            item = SequenceAt(items, last)  q = Add(p, item) }>
    }""")
    feeds = {"x": np.float32([1, 2]), "n": np.array(3)}
    assert model.run(None, feeds)[0].tolist() == [-2, -4]
    assert "host:" not in model.explain(feeds)
