"""Finding the device, or saying what is missing."""

import importlib.util
import os
from functools import cache

from opkiln.backends.gpu.device import Device
from opkiln.errors import UnsupportedError

_INSTALL = 'install opkiln with its extra "gpu"'
_INTERPRET = "TRITON_INTERPRET=1 runs its kernels on the CPU, slowly"


def open_device() -> Device:
    return _device(os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "yes", "on", "y"))


@cache
def _device(interpreted: bool) -> Device:
    if importlib.util.find_spec("triton") is None:
        raise UnsupportedError(f"the gpu back end needs Triton: {_INSTALL}. With no GPU, {_INTERPRET}")
    if interpreted:
        from opkiln.backends.gpu.interpreted import InterpretedDevice

        return InterpretedDevice()
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            f"the gpu back end needs a GPU, and PyTorch for its memory: {_INSTALL}. {_INTERPRET}"
        )
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"the gpu back end needs PyTorch, which fails to load: {error}") from error

    # Triton is not imported until it is known to be wanted, since that fixes whether it interprets.
    if not torch.cuda.is_available():
        cause = (
            "finds none" if torch.version.cuda or torch.version.hip else "was built without support for one"
        )
        raise UnsupportedError(
            f"the gpu back end needs a GPU, and PyTorch {torch.__version__} {cause}. {_INTERPRET}"
        )
    try:
        from opkiln.backends.gpu.torch_device import TorchDevice

        return TorchDevice()
    except Exception as error:  # Triton builds its driver now, and each missing part raises another type
        raise UnsupportedError(
            "the gpu back end cannot start Triton, which needs a C compiler, Python's headers and "
            f"the GPU's driver: {error}"
        ) from error
