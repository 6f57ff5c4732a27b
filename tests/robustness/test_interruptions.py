"""Ctrl-C at any point is never lost, and leaves every session usable."""

import contextlib
import gc
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkiln
from harness import onnx_model, onnx_session
from opkiln.system import interrupts

X = np.arange(6, dtype=np.float32)
GATHER = "g (float[n] x, int64[1] i) => (float[1] y) { z = Neg(x)  y = Gather(z, i) }"


def is_interrupted(action, after_calls):
    """Presses Ctrl-C as that many functions have been entered or left. False if `action` ends before then."""
    events, pressed = itertools.count(), []

    def count(frame, event, argument):
        if next(events) == after_calls:
            sys.setprofile(None)
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not pressed, f"Ctrl-C was lost after {after_calls} calls"
    return False


def chain_of(functions):
    """A model whose kernel is new to the process."""
    lines = [f"t{i + 1} = {name}(t{i})" for i, name in enumerate(functions)]
    return onnx_session(f"g (float[n] t0) => (float[n] t{len(lines)}) {{ {' '.join(lines)} }}")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_while_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    chain_of(["Neg"]).run(None, {"t0": X})
    fresh = itertools.product(["Abs", "Floor", "Ceil", "Round"], repeat=5)
    with ThreadPoolExecutor(1) as other_thread:
        for after_calls in itertools.count(1, 1499):
            session = chain_of(next(fresh))
            interrupted = is_interrupted(lambda: session.run(None, {"t0": X}), after_calls)  # noqa: B023
            (y,) = other_thread.submit(session.run, None, {"t0": X}).result(timeout=60)
            np.testing.assert_array_equal(y, X)
            if not interrupted:
                break
    assert after_calls > 10_000
    assert not list(tmp_path.glob("*.part"))


def test_during_a_faulting_call():
    session, options = onnx_session(GATHER), opkiln.RunOptions()

    def fail():
        with contextlib.suppress(opkiln.InputError):
            session.run(None, {"x": X, "i": [9]}, options)

    fail()
    for after_calls in itertools.count():
        options.terminate = False
        if not is_interrupted(fail, after_calls):
            break
        options.terminate = True  # which must not outlive its call either
        assert session.run(None, {"x": X, "i": [2]}, opkiln.RunOptions())[0] == -2
    assert after_calls > 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_inside_a_finalizer_while_compiling():
    class PressesWhenDropped:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    victims = [PressesWhenDropped()]

    @opkiln.register_operator("DropsAnObject")
    def drop(x):
        victims.clear()
        return x

    session = opkiln.InferenceSession(onnx_model("g (float[n] x) => (float[n] y) { y = DropsAnObject(x) }"))
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": X})
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X)


def test_dropping_a_session_runs_no_code_that_could_swallow_it():
    session = onnx_session(
        "g (float[n] x) => (float[m] y) { r = RandomNormalLike(x)  y = Concat<axis = 0>(r, x) }"
    )
    session.run(None, {"x": X})
    gc.collect()
    called = []
    sys.setprofile(lambda frame, event, argument: event == "call" and called.append(frame.f_code))
    del session
    gc.collect()
    sys.setprofile(None)
    assert not called


def test_a_deferred_interrupt_arrives_at_the_end_of_the_block():
    finished = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        finished.append(True)
    assert finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
