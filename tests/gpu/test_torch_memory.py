"""What `TorchDevice` asks of PyTorch, tried on its CPU tensors. Launches go to the interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest

import opkiln
from harness import onnx_session
from opkiln.backends.gpu import opening
from opkiln.backends.gpu.device import Device
from opkiln.session import devices


@pytest.fixture
def torch(monkeypatch):
    torch, interpreter = pytest.importorskip("torch"), opening.open_device()
    if interpreter.chip.vendor != "interpreter":
        pytest.skip("on a GPU, the other tests use the real thing")
    from opkiln.backends.gpu.torch_device import TorchDevice

    device = TorchDevice.__new__(TorchDevice)
    Device.__init__(device)
    vars(device).update(
        {name: getattr(interpreter, name) for name in ("chip", "name", "launch", "record", "wait")}
    )
    device._torch_device = torch.device("cpu")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda place: SimpleNamespace(total_memory=1 << 30)
    )
    monkeypatch.setattr(opening, "_device", lambda interpreted: device)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda self: (2 if self.requires_grad else 1, 0))
    yield torch
    devices._copy_program.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_tensors_of_any_strides_pass_in_and_out(torch, dtype):
    kind = {"float32": "float", "float8_e4m3fn": "float8e4m3fn"}.get(dtype, dtype)
    session = onnx_session(f"g ({kind}[a, b] x) => ({kind}[b, a] y) {{ y = Transpose(x) }}", backend="gpu")
    whole = torch.arange(12.0, requires_grad=True).reshape(3, 4).to(getattr(torch, dtype))
    for x in (whole, whole.T, whole[1:, ::2], whole[:0]):
        (y,) = session.run(None, {"x": x})
        assert isinstance(y, opkiln.DeviceTensor)
        assert torch.equal(torch.from_dlpack(y).float(), x.T.float())
    assert devices.adopt(whole).memory.address == whole.data_ptr()


def test_arrays_go_there_and_back(torch):
    device = opening.open_device()
    for array in (np.broadcast_to(np.int16([1, 2]), (3, 2)), np.array(True), np.zeros((0, 3))):
        np.testing.assert_array_equal(device.upload(array).numpy(), array, strict=True)
    with pytest.raises(opkiln.ResourceError, match="needs 2,147,483,648 bytes"):
        device.allocate(1 << 31)
