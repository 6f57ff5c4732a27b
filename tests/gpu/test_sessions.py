"""Providers, tensors on the device, and replaying launches."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkiln
from harness import onnx_model
from opkiln import DeviceTensor, OrtValue
from opkiln.backends.gpu.opening import open_device

MODEL = onnx_model(
    """g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    a = MatMul(x, w) b = Relu(a) y = Softmax(b) }"""
)
X = np.float32([[1, 0], [0, -1], [0.5, 0.25]])
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def expected(x):
    return opkiln.InferenceSession(MODEL, backend="reference").run(None, {"x": x})[0]


def test_the_gpu_is_not_offered_unasked():
    assert (opkiln.get_available_providers(), opkiln.get_device()) == ([CPU], "CPU")
    assert opkiln.InferenceSession(MODEL).get_providers() == [CPU]


def test_providers_choose_the_back_end():
    session = opkiln.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 0}), CPU])
    assert session.get_providers() == [CUDA, CPU]
    np.testing.assert_allclose(session.run(None, {"x": X})[0], expected(X), 1e-6)
    session.set_providers([CPU, CUDA])
    assert session.get_providers() == [CPU]
    np.testing.assert_allclose(session.run(None, {"x": X})[0], expected(X), 1e-6)
    with pytest.raises(opkiln.UnsupportedError, match="CUDA_VISIBLE_DEVICES"):
        opkiln.InferenceSession(MODEL, providers=[CUDA], provider_options=[{"device_id": 7}])


def test_results_stay_where_the_feeds_are():
    session, value = opkiln.InferenceSession(MODEL, backend="gpu"), OrtValue.ortvalue_from_numpy(X, "cuda")
    assert (value.device_name(), value.shape(), value.data_type()) == ("cuda", [3, 2], "tensor(float)")
    assert isinstance(session.run(None, {"x": value})[0], np.ndarray)
    (once,) = session.run_with_ort_values(None, {"x": value})
    (twice,) = session.run(None, {"x": once.contents})
    assert once.device_name() == "cuda" and isinstance(twice, DeviceTensor)
    np.testing.assert_allclose(twice, expected(expected(X)), 1e-6)
    np.testing.assert_allclose(opkiln.InferenceSession(MODEL).run(None, {"x": value})[0], expected(X), 1e-6)
    with pytest.raises(opkiln.InputError, match="has type float64"):
        session.run(None, {"x": OrtValue.ortvalue_from_numpy(X.astype(np.float64), "cuda")})


def test_io_binding_on_the_device():
    session = opkiln.InferenceSession(MODEL, backend="gpu")
    x, y = (OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda") for _ in range(2))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, y.data_ptr())
    binding.bind_output("a", "cpu")
    binding.bind_output("b", "cuda")
    x.update_inplace(X)
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cpu", "cuda"]
    np.testing.assert_allclose(y.numpy(), expected(X), 1e-6)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[2], [[1, 2], [0, 0], [1.25, 2]])


def test_dlpack_shares_memory():
    device = open_device()
    tensor = device.upload(X)
    library = np if device.chip.vendor == "interpreter" else pytest.importorskip("torch")
    library.from_dlpack(tensor)[0, 0] = 7
    assert tensor.numpy()[0, 0] == 7


def test_launches_are_recorded_once_and_replayed_on_new_data(monkeypatch):
    device, recorded = open_device(), []
    record, allocate, pool = device.record, device.allocate, {}
    monkeypatch.setattr(device, "record", lambda calls: (recorded.append(len(calls)), record(calls))[1])
    monkeypatch.setattr(
        device,
        "allocate",
        lambda size: pool.setdefault(size, allocate(size)) if size == X.nbytes else allocate(size),
    )
    session, x = opkiln.InferenceSession(MODEL, backend="gpu"), device.upload(np.zeros(12, np.float32))
    for factor in range(4):
        x.assign(X * factor)
        np.testing.assert_allclose(
            session.run(None, {"x": x.reshaped(X.shape)})[0], expected(X * factor), 1e-6
        )
    assert recorded == [2]
    np.testing.assert_allclose(session.run(None, {"x": x.reshaped((2, 2))})[0], expected(X * 3)[:2], 1e-6)


def test_threads_share_a_session():
    session, batches = (
        opkiln.InferenceSession(MODEL, backend="gpu"),
        [np.tile(X, (n % 3 + 1, 1)) * n for n in range(12)],
    )
    with ThreadPoolExecutor(4) as threads:
        for x, (y,) in zip(batches, threads.map(lambda x: session.run(None, {"x": x}), batches), strict=True):
            np.testing.assert_allclose(y, expected(x), 1e-5)


def test_the_interpreter_must_be_chosen_before_triton_is_imported(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = "import os, triton, opkiln.cli; os.environ['TRITON_INTERPRET'] = '1'; "
    script += "opkiln.cli.main(['check', '--backend', 'gpu'])"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 2 and "before Triton is first imported" in finished.stderr
