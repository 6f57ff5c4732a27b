import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest

import opkiln
from harness import onnx_model
from opkiln.backends.gpu import opening

MODEL = onnx_model("g (float[n] x) => (float[n] y) { y = Relu(x) }")


@pytest.mark.parametrize(
    ("missing", "message"), [("triton", 'needs Triton.*extra "gpu"'), ("torch", "needs a GPU, and PyTorch")]
)
def test_it_says_what_is_missing(missing, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(opening, "_device", opening._device.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == missing else name)
    with pytest.raises(opkiln.UnsupportedError, match=f"{message}.*TRITON_INTERPRET=1"):
        opkiln.InferenceSession(MODEL, backend="gpu")
    with pytest.warns(UserWarning, match=message):
        session = opkiln.InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    assert session.get_providers() == opkiln.get_available_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    "failure",
    [
        RuntimeError("Failed to find C compiler"),
        subprocess.CalledProcessError(1, "gcc"),
        AssertionError("libcuda.so cannot found!"),
    ],
)
def test_a_triton_that_cannot_start_falls_back_to_the_cpu(failure, monkeypatch):
    def start():
        raise failure

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(opening, "_device", opening._device.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setitem(
        sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    )
    monkeypatch.setitem(sys.modules, "opkiln.backends.gpu.torch_device", SimpleNamespace(TorchDevice=start))
    with pytest.raises(opkiln.UnsupportedError, match="needs a C compiler"):
        opkiln.InferenceSession(MODEL, backend="gpu")
    with pytest.warns(UserWarning, match=str(failure)):
        session = opkiln.InferenceSession(MODEL, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_importing_and_asking_for_providers_load_neither_triton_nor_pytorch():
    script = """
import sys, opkiln, opkiln.conv
opkiln.get_available_providers(), opkiln.get_device()
sys.exit("triton" in sys.modules or "torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
