"""From a kernel's text to Triton's function for it."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from opkiln.backends.gpu.device import DevicePointer, KernelCall
from opkiln.backends.gpu.source import stored_type
from opkiln.errors import ResourceError


def define(name: str, text: str, **replacements: Any) -> Any:
    """Triton gets a function's source through `inspect`, so the text is also put in `linecache`."""
    file = f"<opkiln kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": "opkiln_kernels", "triton": triton, "tl": tl, "libdevice": libdevice} | replacements
    exec(compile(text, file, "exec"), scope)
    return scope[name]


_defined = lru_cache(None)(define)
"""Never dropped: a recorded graph may still run a kernel's code."""


def element_type(pointer: DevicePointer) -> Any:
    return getattr(tl, stored_type(pointer.dtype).name)


class _Tensor:
    """Stands in for a PyTorch tensor, of which Triton asks only the type and the address."""

    def __init__(self, pointer: DevicePointer) -> None:
        self.dtype, self._address = element_type(pointer), pointer.address

    def data_ptr(self) -> int:
        return self._address


def run(call: KernelCall, vendor: str, only_compile: bool = False) -> Any:
    """On Triton's active GPU. Returns the compiled kernel."""
    arguments = [_Tensor(x) if isinstance(x, DevicePointer) else x for x in call.arguments]
    # As on the CPU, a product is rounded before it is added, and subnormals are kept.
    exact = {"enable_fp_fusion": False}
    if vendor == "cuda":
        exact["enable_reflect_ftz"] = False
    kernel = _defined(call.name, call.text)
    options = call.options | exact
    while True:
        try:
            return kernel.run(*arguments, grid=(call.programs,), warmup=only_compile, **options)
        except triton.OutOfResources as error:
            # Tiles are chosen by an estimate of shared memory, and each stage takes a share of it.
            if options["num_stages"] == 1:
                raise ResourceError(
                    f"the {call.name} kernel needs {error.required:,} of {error.name}, "
                    f"and the GPU has {error.limit:,}"
                ) from error
            options["num_stages"] -= 1
