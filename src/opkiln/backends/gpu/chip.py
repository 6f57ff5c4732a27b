"""What kernels may assume about a GPU."""

from dataclasses import dataclass

from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import bfloat16, float16, float32, int8

_OCP = dtypes.float8_e4m3fn, dtypes.float8_e5m2
_FNUZ = dtypes.float8_e4m3fnuz, dtypes.float8_e5m2fnuz
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, "gfx950": 160}
"""A chip that is not listed is taken to have the least of its generation."""


@dataclass(frozen=True)
class Chip:
    vendor: str
    """Triton's name: "cuda" or "hip"; or "interpreter"."""
    dot_types: tuple[DType, ...]
    """The operands that `tl.dot` takes as they are. Others are converted first."""
    shared_bytes: int
    """The most shared memory that one program may use."""
    saturating_types: tuple[DType, ...] = ()
    """The float8 types that one instruction rounds to, as `ops.SaturatingCast` does."""
    stages: int = 2
    """The depth of Triton's pipeline: how many tiles of a product are loaded ahead."""
    converts_float16 = True


INTERPRETER = Chip("interpreter", (float16, float32, int8), 99 << 10)
"""It lacks bfloat16, whose `tl.dot` is wrong there, and float8, where that loses NaN and some subnormals."""


def chip_for(vendor: str, architecture: int | str) -> Chip:
    """From Triton's description of a target, such as ("cuda", 90) or ("hip", "gfx942")."""
    common = float16, bfloat16, float32, int8

    def shared_bytes(least_kib: int) -> int:
        return _SHARED_KIB.get(architecture, least_kib) << 10

    if vendor == "hip":
        float8 = {"gfx942": _FNUZ, "gfx950": _OCP}.get(str(architecture), ())
        return Chip(vendor, common + float8, shared_bytes(64))
    if int(architecture) < 80:
        return Chip(vendor, (float16, float32), shared_bytes(48))
    float8 = _OCP if int(architecture) >= 89 else ()
    return Chip(vendor, common + float8, shared_bytes(99), float8, stages=3)
