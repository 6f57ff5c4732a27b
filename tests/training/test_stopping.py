"""A trainer that is interrupted, or dropped."""

import gc
import itertools
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

import opkiln
from harness import BACKENDS, onnx_model

MODEL = "g (float[n, 1] x) => (float[n, 1] y) <float[1, 1] w = {0}> { y = MatMul(x, w) }"
FEEDS = {"x": np.ones((1, 1), np.float32)}


def counting_trainer(text=MODEL, backend="cpu"):
    """Each step lowers its weight by 1."""
    return opkiln.Trainer(onnx_model(text), None, opkiln.optim.SGD(1), ["w"], backend=backend)


def interrupt_at_line(number, presses, work):
    """Presses Ctrl-C at that line of the work's Python. Returns whether the work got so far."""
    lines, pressed = itertools.count(), []

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            pressed.append(True)
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        return trace

    usual = sys.gettrace()
    gc.disable()  # Python drops an exception that lands in another test's finalizer
    try:
        sys.settrace(trace)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
        gc.enable()
    assert not pressed, f"Ctrl-C at line {number} was lost"
    return False


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_at_any_line_of_a_step_leaves_weights_and_counters_agreed(presses):
    trainer, handler = counting_trainer(), signal.getsignal(signal.SIGINT)
    trainer.step(FEEDS)
    for number in itertools.count():
        if not interrupt_at_line(number, presses, lambda: trainer.step(FEEDS)):
            break
        assert -trainer.weights["w"].item() == trainer.progress.steps == trainer.progress.batches
    assert number > 100
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_ends_an_endless_loop_in_a_step():
    text = """g (float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {0}, bool yes = {1}, float zero = {0}> {
        z = Loop("", yes, x) <body = b (int64 i, bool c, float[1, 1] a) => (bool more, float[1, 1] less) {
            less = Floor(a)
            sum = ReduceSum <keepdims = 0> (less)
            more = Greater(sum, zero) }>
        y = MatMul(z, w) }"""
    trainer = counting_trainer(text)
    trainer.step({"x": FEEDS["x"] * 0})
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        trainer.step(FEEDS)
    assert (trainer.progress.steps, trainer.weights["w"].item()) == (1, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_is_dropped_needs_no_collector(backend):
    trainer, target = opkiln.Trainer(onnx_model(MODEL), "mse", backend=backend), np.ones((1, 1), np.float32)
    function = opkiln.value_and_grad(onnx_model(MODEL), backend=backend)
    gc.disable()
    try:
        trainer.step(FEEDS, target)
        trainer.evaluate(FEEDS, target)
        function(FEEDS)
        watched = [weakref.ref(x) for x in (trainer, trainer.model, function, function.model, target)]
        watched += map(weakref.ref, trainer.optimizer_state.values())
        del trainer, function, target
        assert [ref() for ref in watched] == [None] * 7
    finally:
        gc.enable()
