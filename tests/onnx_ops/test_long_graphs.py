"""Reading and lowering neither recurse on a graph's depth, nor take time that is quadratic in it."""

import sys

import numpy as np
import pytest

from harness import assert_same, onnx_session
from opkiln.frontends.onnx.syntax import OnnxGraph, OnnxNode

X = np.arange(2, dtype=np.float32)
LINKS = 2 * sys.getrecursionlimit()


def chain(first, link, last, links=LINKS):
    """The nodes stand in the file from the last to the first."""
    nodes = [link.replace("@in", f"v{i}").replace("@out", f"v{i + 1}") for i in reversed(range(links))]
    text = f"""g (float[n] x) => (y) <int64 zero = {{0}}, bool yes = {{1}}> {{
        {last.replace("@in", f"v{links}")} {" ".join(nodes)} v0 = {first}(x)
    }}"""
    return onnx_session(text, backend="reference")


@pytest.mark.parametrize(
    ("link", "factor"),
    [
        ("@out = Add(@in, x)", LINKS + 1),
        ("@out_s = Shape(@in) @out = Reshape(@in, @out_s)", 1),
        ("@out = If (yes) <then_branch = t () => (a) { a = Neg(@in) }, else_branch = e () => (x) {}>", 1),
    ],
)
def test_a_chain_in_reverse_order(link, factor):
    assert_same(chain("Identity", link, "y = Identity(@in)").run(None, {"x": X})[0], X * factor)


def test_a_chain_of_insertions_is_one_concatenation():
    link = "@out_a = SequenceAt(@in, zero) @out = SequenceInsert(@in, @out_a)"
    session = chain("SequenceConstruct", link, "y = ConcatFromSequence <axis = 0> (@in)")
    assert_same(session.run(None, {"x": X})[0], np.tile(X, LINKS + 1))
    assert "host:" not in session.explain({"x": X})


def test_two_insertions_into_one_long_sequence():
    last = """m = Neg(x) a = SequenceInsert(@in, m) d = Add(x, x) b = SequenceInsert(@in, d)
        ya = ConcatFromSequence <axis = 0> (a) yb = ConcatFromSequence <axis = 0> (b) y = Sub(yb, ya)"""
    (y,) = chain("SequenceConstruct", "@out = SequenceInsert(@in, x)", last, 300).run(None, {"x": X})
    assert_same(y, np.concatenate([np.zeros(602, np.float32), 3 * X]))


def test_a_long_sequence_as_an_output():
    session = chain("SequenceConstruct", "@out = SequenceInsert(@in, x)", "y = Identity(@in)", 300)
    assert_same(np.stack(session.run(None, {"x": X})[0]), np.tile(X, (301, 1)))


def test_ordering_looks_at_each_input_of_a_wide_node_a_few_times():
    class Counting(dict):
        lookups = 0

        def get(self, name):
            self.lookups += 1
            return super().get(name)

    names = [f"v{i}" for i in range(1000)]
    parts = [OnnxNode("Neg", "", "", ["x"], [name], {}) for name in names]
    whole = OnnxNode("Concat", "", "", names, ["y"], {})
    graph = OnnxGraph([], [], {}, [whole, *parts])
    graph.producers = Counting(graph.producers)
    assert graph.schedule(["y"]) == [*parts, whole]
    assert graph.producers.lookups < 10 * len(names)
