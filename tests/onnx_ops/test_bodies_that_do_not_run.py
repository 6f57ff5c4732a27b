"""A loop that makes no pass or a branch not taken cannot fail, and owes nothing to earlier calls."""

from functools import partial

import numpy as np
import pytest

import opkiln
from harness import BACKENDS, assert_same, onnx_session

START = np.arange(3, dtype=np.float32)
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
NO_ROWS = ROWS[:0]
NUMBERS = """<float[3] start = {0, 1, 2}, int64 zero = {0}, int64 nine = {9}, int64[1] front = {0},
    int64[1] one = {1}, int64[1] three = {3}, int64[1] many = {300}, int64[1] vast = {1099511627776}>"""

NEEDS_A_ROW = [
    "step = Gather(x, zero)",
    "first = Slice(x, front, one) step = Squeeze(first, front)",
    "first = Slice(x, front, one) step = Reshape(first, three)",
    "best = ArgMax <keepdims = 0> (x) top = Gather(x, best) step = ReduceMax <keepdims = 0> (top, front)",
]
ALWAYS_FAILS = [
    "step = Gather(start, nine)",
    "places = Expand(nine, many) wrong = Gather(start, places) step = Slice(wrong, front, three)",
    """nines = Expand(nine, many) wrong = Div(many, front) all = Mul(nines, wrong)
    some = Slice(all, front, three) step = Cast <to = 1> (some)""",
    """zeros = Expand(zero, many) wrong = Div(many, zeros)
    some = Slice(wrong, front, three) step = Cast <to = 1> (some)""",
    "ones = Expand(nine, vast) all = CumSum(ones, zero) last = ReduceMax(all) step = Cast <to = 1> (last)",
    "step = Concat <axis = 0> (start, start)",
]
LIMITS = {
    "shape": 'shape = Shape(x) n = Gather(shape, zero) y, rows = Loop (n, "", start)',
    "data": 'n = Identity(trips) y, rows = Loop (n, "", start)',
    "condition": "go = Greater(trips, zero) y, rows = Loop (one, go, start)",
}


@pytest.fixture(params=BACKENDS)
def session(request):
    return partial(onnx_session, backend=request.param)


def summing_loop(limit, step):
    return f"""g (float[n, m] x, int64 trips) => (y, rows) {NUMBERS} {{
        {LIMITS[limit]} <body = b (i, c, v) => (c, w, float[3] row) {{
            {step}
            w = Add(v, step)
            row = Neg(w)
        }}>
    }}"""


def assert_no_pass(model):
    y, rows = model.run(None, {"x": NO_ROWS, "trips": np.array(0)})
    assert_same(y, START)
    assert_same(rows, NO_ROWS)


@pytest.mark.parametrize("step", NEEDS_A_ROW)
@pytest.mark.parametrize("limit", LIMITS)
def test_a_body_that_needs_a_row(session, limit, step):
    model = session(summing_loop(limit, step))
    assert_no_pass(model)
    y, rows = model.run(None, {"x": ROWS[1:], "trips": np.array(1)})
    assert_same(y, START + ROWS[1])
    assert_same(rows, -y[None])
    assert_no_pass(model)


@pytest.mark.parametrize("step", ALWAYS_FAILS)
@pytest.mark.parametrize("limit", ["shape", "condition"])
def test_a_body_that_always_fails(session, limit, step):
    model = session(summing_loop(limit, step))
    assert_no_pass(model)
    with pytest.raises(opkiln.OpkilnError, match=r"(Gather|Div|CumSum|Add) '"):
        model.run(None, {"x": ROWS, "trips": np.array(2)})
    assert_no_pass(model)


@pytest.mark.parametrize("declared", ["float[3] row", "float[m] row", "row"])
@pytest.mark.parametrize("order", [(0, 2, 0), (2, 0)])
def test_rows_keep_their_shape_whatever_ran_before(session, declared, order):
    model = session(f"""g (float[n, m] x) => (rows) {NUMBERS} {{
        shape = Shape(x) n = Gather(shape, zero)
        rows = Loop (n, "") <body = b (i, c) => (c, {declared}) {{
            end = Unsqueeze(i, front)
            before = Slice(x, front, end)
            row = ReduceSum <keepdims = 0> (before, front)
        }}>
    }}""")
    for count in order:
        x = ROWS[:count]
        assert_same(model.run(None, {"x": x})[0], x.cumsum(0) - x)


def test_a_plan_whose_body_failed_serves_no_other_sizes(session):
    text = f"""g (float[n] x, int64 trips) => (rows) {NUMBERS} {{
        rows = Loop (trips, "") <body = b (i, c) => (c, row) {{ row = Add(x, start) }}>
    }}"""
    used = session(text)
    for length in (2, 3, 2):
        feeds = {"x": np.ones(length, np.float32), "trips": np.array(0)}
        assert_same(used.run(None, feeds)[0], session(text).run(None, feeds)[0])


def test_declared_lengths_win_over_those_that_empty_inputs_give(session):
    model = session(f"""g (float[n, 3] x, int64 trips) => (rows) {NUMBERS} {{
        rows = Loop (trips, "") <body = b (i, c) => (c, float[1, 3] row) {{ row = Slice(x, front, one) }}>
    }}""")
    for count in (0, 2, 0):
        x = ROWS[:count]
        assert model.run(None, {"x": x, "trips": np.array(count)})[0].shape == (count, 1, 3)


def test_a_body_whose_constants_give_a_size(session):
    model = session(f"""g (int64 trips) => (rows) {NUMBERS} {{
        rows = Loop (trips, "") <body = b (i, c) => (c, int64[1, 2] row) {{ row = NonZero(start) }}>
    }}""")
    for trips in (0, 2, 0):
        assert_same(model.run(None, {"trips": np.array(trips)})[0], np.tile([[1, 2]], (trips, 1, 1)))


@pytest.mark.parametrize("inner", ["n", "trips"])
def test_an_inner_loop_that_makes_no_pass(session, inner):
    model = session(f"""g (float[n, 3] x, int64 trips) => (y) {NUMBERS} {{
        shape = Shape(x) n = Gather(shape, zero)
        y = Loop (three, "", start) <body = outer (i, c, v) => (c, w) {{
            u = Loop ({inner}, "", v) <body = inner (j, d, a) => (d, b) {{
                first = Gather(x, zero)
                b = Add(a, first)
            }}>
            w = Add(u, start)
        }}>
    }}""")
    for count in (0, 2, 0):
        (y,) = model.run(None, {"x": ROWS[:count], "trips": np.array(count)})
        assert_same(y, 4 * START + 3 * count * ROWS[0])


def test_a_scan_over_nothing(session):
    model = session(f"""g (float[n, 3] x) => (y, rows) {NUMBERS} {{
        y, rows = Scan (start, x) <num_scan_inputs = 1, body = b (s, v) => (t, float[3] row) {{
            first = Gather(x, zero)
            row = Sub(v, first)
            t = Add(s, row)
        }}>
    }}""")
    for x in (NO_ROWS, ROWS, NO_ROWS):
        y, rows = model.run(None, {"x": x})
        assert_same(rows, x - ROWS[0])
        assert_same(y, START + rows.sum(0))


def test_a_batched_scan_over_no_items(session):
    text = """g (int64[b] lengths, float[b] start, float[b, 3] x) => (total, sums) {
        total, sums = Scan (lengths, start, x) <num_scan_inputs = 1,
            body = b (s, v) => (float t, float r) { t = Add(s, v) r = Neg(t) }>
    }"""
    total, sums = session(text, 8).run(None, {"lengths": np.int64([]), "start": START[:0], "x": NO_ROWS})
    assert (total.shape, sums.shape) == ((0,), (0, 3))


def test_a_map_over_an_empty_sequence(session):
    model = session(f"""g (seq(float[3]) s) => (seq(float) y) {NUMBERS} {{
        y = SequenceMap (s) <body = b (v) => (w) {{ wrong = Gather(start, nine) w = Add(v, wrong) }}>
    }}""")
    assert model.run(None, {"s": []}) == [[]]


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("step", [NEEDS_A_ROW[0], ALWAYS_FAILS[1]])
def test_a_branch_that_is_not_taken(session, step, size):
    model = session(f"""g (float[n, 3] x, float[k] signs) => (y) {NUMBERS} {{
        total = ReduceSum <keepdims = 0> (signs)
        flag = Cast <to = 9> (total)
        y = If (flag) <then_branch = t () => (step) {{ {step} }}, else_branch = e () => (start) {{}}>
    }}""")
    assert_same(model.run(None, {"x": NO_ROWS, "signs": np.zeros(size, np.float32)})[0], START)
    with pytest.raises(opkiln.InputError, match="out of range"):
        model.run(None, {"x": NO_ROWS, "signs": np.ones(size, np.float32)})
