import importlib.util
import subprocess
import sys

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


def test_importing_opkiln_loads_neither_triton_nor_pytorch():
    script = "import sys, opkiln, opkiln.conv; sys.exit('triton' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
