"""The parameters that convolutions and pools share. NNAPI lists width before height."""

from collections.abc import Sequence
from typing import Any

from opkiln.frontends.mobile import spatial
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.nnapi.registry import NnapiCall
from opkiln.graph import Dim

EXPLICIT = "pad_left:int pad_right:int pad_top:int pad_bottom:int stride_w:int stride_h:int"
IMPLICIT = "padding:int stride_w:int stride_h:int"


def forms(head: str, tail: str) -> list[str]:
    """A signature with explicit padding, and one with a padding scheme."""
    return [f"{head} {middle} {tail}" for middle in (EXPLICIT, IMPLICIT)]


def pair(call: NnapiCall, stem: str) -> list[int]:
    """Height and width, or ones if the operands are absent."""
    return [call.integer(f"{stem}_{side}", 1, at_least=1) for side in "hw"]


def is_same(call: NnapiCall) -> bool:
    return call.choice("padding", {1: True, 2: False})


def geometry(
    call: NnapiCall, image: Tensor, size: Sequence[Dim], is_transposed: bool = False
) -> dict[str, Any]:
    """The window's keywords for the functions in `mobile.layers`."""
    strides, dilations = pair(call, "stride"), pair(call, "dilation")
    if "padding" in call:
        return spatial.window(image, size, is_same(call), strides, dilations)
    top, left = (call.dim(key, at_least=0) for key in ("pad_top", "pad_left"))
    # Negative trailing padding lengthens a transposed convolution's result, whose size strides leave open.
    least = None if is_transposed else 0
    bottom, right = (call.dim(key, at_least=least) for key in ("pad_bottom", "pad_right"))
    return {"strides": strides, "dilations": dilations, "before": (top, left), "after": (bottom, right)}
