"""Pooling, resizing, and moving cells between space, depth and batch."""

from collections.abc import Callable
from functools import partial

from opkiln import ops
from opkiln.frontends.mobile import layers, spatial
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.nnapi import windows
from opkiln.frontends.nnapi.operands import FLOAT, REALS
from opkiln.frontends.nnapi.registry import NnapiCall, operation
from opkiln.graph import Dim, Value, current, dims, dtypes
from opkiln.ops.checks import require_shape

POOL = windows.forms("input:T[4]", "size_w:int size_h:int activation:int | layout:bool -> output:same[4]")


def pool(layer: Callable[..., Tensor], call: NnapiCall) -> Tensor:
    x, size = call.image(), windows.pair(call, "size")
    return call.laid_out(layer(x, size, call.result, call.bounds(), **windows.geometry(call, x, size)))


operation("AVERAGE_POOL_2D", *POOL, T=REALS)(partial(pool, layers.average_pool))
operation("MAX_POOL_2D", *POOL, T=REALS)(partial(pool, layers.max_pool))
operation("L2_POOL_2D", *POOL, T=FLOAT)(partial(pool, layers.l2_pool))


def _resize_forms(layout: str) -> list[str]:
    ending = f"{layout} | align_corners:bool | half_pixel:bool -> output:same[4]"
    return [f"input:T[4] width:{kind} height:{kind} {ending}" for kind in ("int", "float")]


def _resized_length(call: NnapiCall, key: str, length: Dim) -> Dim:
    """An integer operand is the new length, and a float one a factor."""
    if call.operand(key).type == "INT32":
        return call.dim(key, at_least=1)
    factor = call[key].real
    scaled = ops.dim_of(ops.cast(ops.as_value(length, factor.dtype) * factor, dtypes.int32))
    if not current().guards.at_most(1, scaled):
        raise call.error(key, f"holds {call.number(key)}, which leaves none of {dims.example(length)} cells")
    return scaled


def resize(method: Callable[..., Tensor], call: NnapiCall) -> Tensor:
    x, align_corners, half_pixel = call.image(), call.flag("align_corners"), call.flag("half_pixel")
    if align_corners and half_pixel:
        raise call.error("half_pixel", "must be false when align_corners is true")
    size = _resized_length(call, "height", x.shape[1]), _resized_length(call, "width", x.shape[2])
    return call.laid_out(method(x, size, align_corners, half_pixel))


operation("RESIZE_BILINEAR", *_resize_forms("| layout:bool"), T=REALS)(
    partial(resize, spatial.resize_bilinear)
)
operation("RESIZE_NEAREST_NEIGHBOR", *_resize_forms("layout:bool"), T=REALS)(
    partial(resize, spatial.resize_nearest)
)


def regroup(method: Callable[[Value, int], Value], call: NnapiCall) -> Tensor:
    x = call.image()
    return call.laid_out(x.with_stored(method(x.stored, call.integer("block", at_least=1))))


for name, method in {
    "DEPTH_TO_SPACE": spatial.depth_to_space,
    "SPACE_TO_DEPTH": spatial.space_to_depth,
}.items():
    operation(name, "input:T[4] block:int | layout:bool -> output:same[4]", T=REALS)(partial(regroup, method))


@operation("BATCH_TO_SPACE_ND", "input:T[4] blocks:ints[1] | layout:bool -> output:same[4]", T=REALS)
def batch_to_space(call: NnapiCall) -> Tensor:
    x = call.image()
    return call.laid_out(
        x.with_stored(spatial.batch_to_space(x.stored, call.integers("blocks", 2, at_least=1)))
    )


@operation(
    "SPACE_TO_BATCH_ND", "input:T[4] blocks:ints[1] paddings:ints[2] | layout:bool -> output:same[4]", T=REALS
)
def space_to_batch(call: NnapiCall) -> Tensor:
    require_shape(call["paddings"].stored, (2, 2), call.label("paddings"))
    blocks, paddings = call.integers("blocks", 2, at_least=1), call.dims("paddings", at_least=0)
    return call.laid_out(spatial.space_to_batch(call.image(), blocks, paddings[::2], paddings[1::2]))
