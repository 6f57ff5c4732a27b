import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opkiln
from harness import onnx_model
from opkiln.backends.cpu.backend import CpuBackend

ATTENTION = """
    block (float[batch, length, 32] x) => (float[batch, length, 32] y) {
        size = Constant <value = int64[2] {32, 32}> ()
        w = ConstantOfShape <value = float[1] {0.03}> (size)
        q = MatMul(x, w)
        k = Transpose <perm = [0, 2, 1]> (x)
        scores = MatMul(q, k)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        y = Add(mixed, x)
    }"""
CONVOLUTION = """
    layer (float[batch, 3, height, width] x) => (float[batch, 8, h, w] y) {
        size = Constant <value = int64[4] {8, 3, 3, 3}> ()
        filters = ConstantOfShape <value = float[1] {0.1}> (size)
        features = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, filters)
        y = MaxPool <kernel_shape = [2, 2]> (features)
    }"""


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (ATTENTION, [(1, 1, 32), (1, 16, 32), (7, 129, 32), (2, 2, 32), (0, 5, 32)]),
        (CONVOLUTION, [(1, 3, 8, 8), (5, 3, 31, 17), (2, 3, 3, 64)]),
    ],
    ids=["attention", "convolution"],
)
def test_new_sizes_compile_nothing(text, shapes, monkeypatch):
    plans, compile_plan = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *args: plans.append(compile_plan(*args)) or plans[-1])
    session, reference = (
        opkiln.InferenceSession(onnx_model(text), backend=name) for name in ("cpu", "reference")
    )
    for shape in shapes:
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        np.testing.assert_allclose(session.run(None, feeds)[0], reference.run(None, feeds)[0], atol=1e-4)
    assert len(plans) == 1


COUNT_COMPILES = """
import sys, numpy, opkiln
compiled = []
options = opkiln.SessionOptions(on_compile=lambda done, total: compiled.append(done))
(y,) = opkiln.InferenceSession(sys.argv[1], options).run(None, {"x": numpy.ones((2, 9, 32), "float32")})
assert abs(y - 2).max() < 1e-5
print(len(compiled))
"""


def compiles_in_a_new_process(tmp_path, cache):
    onnx.save(onnx_model(ATTENTION), tmp_path / "model.onnx")
    command = [sys.executable, "-c", COUNT_COMPILES, tmp_path / "model.onnx"]
    return int(subprocess.check_output(command, env=os.environ | {"OPKILN_CACHE_DIR": str(cache)}))


def test_a_second_process_compiles_nothing_but_what_is_damaged(tmp_path):
    cache = tmp_path / "cache"
    assert compiles_in_a_new_process(tmp_path, cache) > 3
    assert compiles_in_a_new_process(tmp_path, cache) == 0
    first, second, *_ = sorted(cache.iterdir())
    first.write_bytes(first.read_bytes()[:-20])
    second.write_bytes(b"")
    assert compiles_in_a_new_process(tmp_path, cache) == 2


def test_a_cache_that_cannot_be_written_costs_only_the_compile(tmp_path):
    (tmp_path / "file").touch()
    assert compiles_in_a_new_process(tmp_path, tmp_path / "file" / "cache") > 3


def test_a_dump_shows_the_plan_and_each_kernels_code(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_DUMP_DIR", str(tmp_path / "dump"))
    opkiln.InferenceSession(onnx_model(CONVOLUTION)).run(None, {"x": np.ones((1, 3, 8, 8), np.float32)})
    (plan,) = tmp_path.glob("dump/plan-*.txt")
    (code,) = tmp_path.glob("dump/conv-*.ll")
    assert f"CALL {code.stem}" in plan.read_text()
    assert "define i64 @routine" in code.read_text()
    assert "routine:" in code.with_suffix(".s").read_text()
