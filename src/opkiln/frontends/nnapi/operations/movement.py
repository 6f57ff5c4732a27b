"""Operations that reshape, cut, join and pad tensors without changing a value."""

from opkiln import ops
from opkiln.frontends.mobile import spatial
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.nnapi.operands import FLOAT, NUMBERS, QUANT8, REALS, TENSORS
from opkiln.frontends.nnapi.registry import NnapiCall, at_least_1d, operation
from opkiln.graph import Dim, Value, current, dims
from opkiln.ops.checks import misfit, require_equal, require_shape
from opkiln.ops.indexing import OUT_OF_RANGE


@operation("RESHAPE", "input:T[0-4] shape:ints[1] -> output:same", T=NUMBERS)
def reshape(call: NnapiCall) -> Value:
    guards = current().guards
    shape = [-1 if guards.equal(dim, -1) else dim for dim in call.dims("shape", at_least=-1)]
    return ops.reshape(call["input"].stored, shape)


@operation("EXPAND_DIMS", "input:T axis:int -> output:same", T=NUMBERS)
def expand_dims(call: NnapiCall) -> Value:
    x = call["input"].stored
    return ops.unsqueeze(x, call.axis("axis", x.rank + 1))


@operation("SQUEEZE", "input:T[0-4] axes:ints[1]? -> output:same", T=REALS)
def squeeze(call: NnapiCall) -> Value:
    x = call["input"].stored
    axes = call.axes("axes", x.rank) if "axes" in call else []
    axes = axes or [axis for axis, dim in enumerate(x.shape) if current().guards.equal(dim, 1)]
    return at_least_1d(ops.squeeze(x, *axes))


@operation("TRANSPOSE", "input:T[0-4] permutation:ints[1]? -> output:same", T=REALS)
def transpose(call: NnapiCall) -> Value:
    x = call["input"].stored
    order = call.integers("permutation") if "permutation" in call else []
    return ops.transpose(x, order or range(x.rank)[::-1])


@operation("REVERSE", "input:T[1-8] axis:ints[1] -> output:same", T=NUMBERS)
def reverse(call: NnapiCall) -> Value:
    x = call["input"].stored
    require_shape(call["axis"].stored, (1,), call.label("axis"))
    return ops.flip(x, call.axis("axis", x.rank))


@operation("CHANNEL_SHUFFLE", "input:T[1-4] groups:int axis:int -> output:same", T=REALS)
def channel_shuffle(call: NnapiCall) -> Value:
    x = call["input"].stored
    groups, axis = call.integer("groups", at_least=1), call.axis("axis", x.rank)
    require_equal(x.shape[axis] % groups, 0, f"channels left over from {groups} groups")
    grouped = ops.relabel(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
    return ops.relabel(ops.move_axis(grouped, axis, axis + 1), x.shape)


@operation("CONCATENATION", "*inputs:T[1-4] axis:int -> output:T", T=REALS)
def concatenation(call: NnapiCall) -> Value:
    parts = [part.recoded(call.result).stored for part in call.each("inputs")]
    return ops.concat(parts, call.axis("axis", parts[0].rank))


@operation("PACK", "axis:int first:T[1-31] *others:same? -> output:same", T=NUMBERS)
def pack(call: NnapiCall) -> Value:
    first, axis = call["first"], call.integer("axis")
    if not 0 <= axis <= first.rank:
        raise call.error("axis", f"holds {axis}; expected 0 to {first.rank}")
    return ops.stack([part.stored for part in (first, *call.each("others"))], axis)


@operation("SPLIT", "input:T axis:int count:int -> *outputs:same", T=NUMBERS)
def split(call: NnapiCall) -> list[Value]:
    x, count = call["input"].stored, call.integer("count")
    if count != len(call.outputs):
        raise call.error("count", f"holds {count}, but the operation has {len(call.outputs)} outputs")
    return ops.split(x, call.axis("axis", x.rank), count)


@operation("TILE", "input:T multiples:ints[1] -> output:same", T=NUMBERS)
def tile(call: NnapiCall) -> Value:
    x = call["input"].stored
    return ops.tile(x, call.dims("multiples", x.rank, at_least=0))


@operation("GATHER", "input:T axis:int indices:ints -> output:same", T=NUMBERS)
def gather(call: NnapiCall) -> Value:
    x, indices = call["input"].stored, call["indices"].stored
    return ops.take(x, ops.require(indices, indices >= 0, OUT_OF_RANGE), call.axis("axis", x.rank))


@operation("SLICE", "input:T begins:ints[1] sizes:ints[1] -> output:same", T=NUMBERS)
def slice_(call: NnapiCall) -> Value:
    """A size of -1 runs to the end."""
    x = call["input"].stored
    begins, sizes = call.dims("begins", x.rank, at_least=0), call.dims("sizes", x.rank, at_least=-1)
    for axis, (begin, size) in enumerate(zip(begins, sizes, strict=True)):
        x = ops.narrow(x, axis, begin, x.shape[axis] - begin if current().guards.equal(size, -1) else size)
    return x


@operation(
    "STRIDED_SLICE",
    "input:T[1-4] begins:ints[1] ends:ints[1] strides:ints[1] begin_mask:int end_mask:int shrink_mask:int"
    " -> output:same",
    T=REALS,
)
def strided_slice(call: NnapiCall) -> Value:
    """Unlike TensorFlow's, a shrunk axis is sliced as any other, and must then have one element."""
    x = call["input"].stored
    begins, ends = call.dims("begins", x.rank), call.dims("ends", x.rank)
    strides = call.integers("strides", x.rank)
    x = spatial.strided_slice(x, begins, ends, strides, call.integer("begin_mask"), call.integer("end_mask"))
    shrunk = [axis for axis in range(x.rank) if call.integer("shrink_mask") & (1 << axis)]
    for axis in shrunk:
        if strides[axis] < 0 or not current().guards.equal(x.shape[axis], 1):
            found = f"{dims.example(x.shape[axis])} elements and stride {strides[axis]}"
            raise call.error(
                "shrink_mask", f"drops axis {axis}, which has {found}; expected one and a positive stride"
            )
    return at_least_1d(ops.squeeze(x, *shrunk))


def _paddings(call: NnapiCall) -> tuple[list[Dim], list[Dim]]:
    require_shape(call["paddings"].stored, (call["input"].rank, 2), call.label("paddings"))
    amounts = call.dims("paddings", at_least=0)
    return amounts[::2], amounts[1::2]


@operation("PAD", "input:T[1-4] paddings:ints[2] -> output:same", T=REALS)
def pad(call: NnapiCall) -> Tensor:
    return spatial.pad(call["input"], *_paddings(call))


@operation(
    "PAD_V2",
    "input:F[1-4] paddings:ints[2] fill:float -> output:same",
    "input:Q[1-4] paddings:ints[2] fill:int -> output:same",
    F=FLOAT,
    Q=QUANT8,
)
def pad_with_value(call: NnapiCall) -> Tensor:
    """A quantized tensor's fill is a stored value."""
    x = call["input"]
    return spatial.pad(x, *_paddings(call), ops.cast(call["fill"].stored, x.stored.dtype))


@operation("MIRROR_PAD", "input:T[1-32] paddings:ints[2] mode:int -> output:same", T=NUMBERS)
def mirror_pad(call: NnapiCall) -> Value:
    x, mode = call["input"].stored, call.choice("mode", {0: "reflect", 1: "symmetric"})
    before, after = _paddings(call)
    for axis, length in enumerate(x.shape):
        amount = dims.maximum(before[axis], after[axis])
        room = length - 1 if mode == "reflect" else length  # a reflection leaves out the edge
        if not current().guards.at_most(amount, room):
            found = f"{dims.example(amount)} for axis {axis}; {mode} mode allows {dims.example(room)}"
            raise misfit(f"{call.label('paddings')} holds {found}", amount, room)
    return ops.pad(x, before, after, mode=mode)


@operation(
    "FILL",
    "shape:ints[1] value:Half -> output:Halves",
    "shape:ints[1] value:float -> output:Floats",
    "shape:ints[1] value:int -> output:ints",
    Half=("FLOAT16",),
    Halves=("TENSOR_FLOAT16",),
    Floats=("TENSOR_FLOAT32",),
)
def fill(call: NnapiCall) -> Value:
    return ops.broadcast_to(call["value"].stored, call.dims("shape", at_least=0))


@operation("RANK", "input:T -> output:int", T=TENSORS)
def rank(call: NnapiCall) -> Value:
    return ops.constant(call["input"].rank)
