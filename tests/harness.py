"""Ways to run a small graph in a test."""

import os
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import opkiln
from guarded_memory import guarded
from opkiln.graph import Value, dtypes
from opkiln.session.inference import make_backend
from opkiln.session.program import Program

COMPILED = os.environ.get("OPKILN_TEST_BACKEND", "cpu")
"""`make gpu` holds the GPU's kernels to the same twins."""
BACKENDS = ["reference", COMPILED]
SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared(path):
    """A path in the folder of outside test data; the test is skipped without it."""
    if not (SHARED / path).exists():
        pytest.skip(f"needs ../shared/{path}")
    return SHARED / path


def onnx_model(text, opset=21):
    """A model from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}'
    )


def onnx_session(text, opset=21, backend="cpu"):
    return opkiln.InferenceSession(onnx_model(text, opset), backend=backend)


def program(build, declared, backend=COMPILED, threads=2, keeps_float32=False):
    """`build(*values)`, written with `opkiln.ops`, as a function on a list of arrays."""

    def lower(inputs):
        results = build(*inputs)
        return [results] if isinstance(results, Value) else list(results)

    return Program(make_backend(backend, opkiln.SessionOptions(threads)), lower, declared, keeps_float32)


def steps_of(build, *arrays, backend="cpu"):
    """The profile of the plan that a back end makes for these arrays."""
    return program(build, [x.shape for x in arrays], backend).with_plan(
        arrays, lambda plan: plan.profile(arrays, 1)
    )


def assert_same(actual, expected, tolerance=None):
    """Types and shapes exactly, and integers too. Floats within `tolerance` of the largest expected one."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not dtypes.is_float(expected.dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    if tolerance is None:
        tolerance = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3}.get(expected.dtype.name, 1.6e-2)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def check_twins(build, *arrays, dynamic=True, tolerance=None, backend=COMPILED):
    """Generated code agrees with the NumPy reference, and stays inside its arrays. Returns its results."""
    declared = [None if dynamic else x.shape for x in arrays]
    expected = program(build, declared, "reference")(arrays)
    with guarded():
        actual = program(build, declared, backend)(arrays)
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, tolerance)
    return actual


def random_array(rng, shape, dtype=np.float32):
    dtype = np.dtype(dtype)
    if dtypes.is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    low, high = dtypes.finite_range(dtype)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
