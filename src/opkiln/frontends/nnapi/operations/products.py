"""Convolutions, fully connected layers and matrix products."""

from functools import partial
from typing import Any

from opkiln import ops
from opkiln.frontends.mobile import layers, spatial
from opkiln.frontends.mobile.tensors import UNBOUNDED, Tensor
from opkiln.frontends.nnapi import windows
from opkiln.frontends.nnapi.operands import FLOAT, INT, NUMBERS, PER_CHANNEL, QUANT8, REALS
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.graph import current, dims
from opkiln.ops.checks import misfit, require_equal, require_shape, spell

TYPES: dict[str, Any] = {"T": REALS, "W": REALS + PER_CHANNEL, "B": FLOAT + INT}
OPERANDS = "input:T[4] filter:W[4] bias:B[1]"
ENDING = "activation:int | layout:bool | dilation_w:int dilation_h:int -> output:T[4]"
FIXED_ENDING = "activation:int layout:bool -> output:T[4]"


def _check_weights(operands: DeclaredOperands, channel_dim: int = 0) -> None:
    """Checks that the first three inputs go together: data, weights and bias."""
    x, weights, bias = map(operands.operand, range(3))
    is_quantized = x.type in QUANT8
    is_per_channel = is_quantized and weights.type in PER_CHANNEL
    if weights.type != x.type and not is_per_channel:
        raise operands.error(1, f"is a {weights.type}, which does not go with an input of {x.type}")
    if is_per_channel and weights.channel_dim != channel_dim:
        raise operands.error(1, f"has its scales along axis {weights.channel_dim}; expected {channel_dim}")
    expected = "TENSOR_INT32" if is_quantized else x.type
    if bias.type != expected:
        raise operands.error("bias", f"is a {bias.type}; expected {expected} for an input of {x.type}")
    if is_quantized:
        rule = (
            "a per-channel filter needs" if is_per_channel else "the input's scale times the weights' gives"
        )
        operands.require_quantization("bias", x.scale * weights.scale, 0, rule)


def _window(call: NnapiCall, x: Tensor) -> dict[str, Any]:
    return windows.geometry(call, x, call["filter"].shape[1:3])


@operation("CONV_2D", *windows.forms(OPERANDS, ENDING), check=_check_weights, **TYPES)
@operation(
    "GROUPED_CONV_2D", *windows.forms(OPERANDS, f"groups:int {FIXED_ENDING}"), check=_check_weights, **TYPES
)
def conv(call: NnapiCall) -> Tensor:
    x, groups = call.image(), call.integer("groups", 1, at_least=1)
    return call.laid_out(
        layers.conv(x, call["filter"], call["bias"], call.result, call.bounds(), groups, **_window(call, x))
    )


@operation(
    "DEPTHWISE_CONV_2D",
    *windows.forms(OPERANDS, f"multiplier:int {ENDING}"),
    check=partial(_check_weights, channel_dim=3),
    **TYPES,
)
def depthwise_conv(call: NnapiCall) -> Tensor:
    x, filters = call.image(), call["filter"]
    outputs = x.shape[-1] * call.integer("multiplier", at_least=1)
    require_shape(filters.stored, (1, *filters.shape[1:3], outputs), call.label("filter"))
    return call.laid_out(
        layers.depthwise_conv(x, filters, call["bias"], call.result, call.bounds(), **_window(call, x))
    )


@operation(
    "TRANSPOSE_CONV_2D",
    f"{OPERANDS} {windows.EXPLICIT} {FIXED_ENDING}",
    f"{OPERANDS} output_shape:ints[1] {windows.IMPLICIT} {FIXED_ENDING}",
    check=_check_weights,
    **TYPES,
)
@operation(
    "TRANSPOSE_CONV_EX",  # from Samsung ONE
    f"output_shape:ints[1] filter:T[4] input:T[4] {windows.IMPLICIT} -> output:T[4]",
    T=REALS,
)
def transpose_conv(call: NnapiCall) -> Tensor:
    x = call.image()
    if "output_shape" in call:
        window = _window_for_output_shape(call, x)
    else:
        window = windows.geometry(call, x, call["filter"].shape[1:3], is_transposed=True)
    bounds = call.bounds() if "activation" in call else UNBOUNDED
    return call.laid_out(
        layers.conv_transpose(x, call["filter"], call.get("bias"), call.result, bounds, **window)
    )


def _window_for_output_shape(call: NnapiCall, x: Tensor) -> dict[str, Any]:
    shape = call.dims("output_shape", 4, at_least=0)
    space = tuple(shape[2:] if call.flag("layout") else shape[1:3])
    size, same, strides = call["filter"].shape[1:3], windows.is_same(call), windows.pair(call, "stride")
    # Convolving the result with the same parameters must lead back to the input's size.
    for length, taps, stride, source in zip(space, size, strides, x.shape[1:3], strict=True):
        if not current().guards.equal(dims.ceildiv(length if same else length - taps + 1, stride), source):
            message = f"holds {spell(shape)}, which does not fit an image of {spell(x.shape[1:3])}"
            raise misfit(f"{call.label('output_shape')} {message}", length, source)
    return spatial.transposed_window(x, size, same, strides, space)


@operation(
    "FULLY_CONNECTED",
    "input:T[2-4] weights:T[2] bias:B[1] activation:int -> output:T[2]",
    check=_check_weights,
    **TYPES,
)
def fully_connected(call: NnapiCall) -> Tensor:
    x, weights = call["input"], call["weights"]
    rows = x.with_stored(ops.reshape(x.stored, (-1, weights.shape[1])))
    return layers.fully_connected(rows, weights, call["bias"], call.result, call.bounds())


@operation("BATCH_MATMUL", "a:T[2-4] b:T[2-4] adjoint_a:bool adjoint_b:bool -> output:T", T=NUMBERS)
def batch_matmul(call: NnapiCall) -> Tensor:
    def matrices(key: str) -> Tensor:
        x = call[key]
        return x.with_stored(ops.move_axis(x.stored, -1, -2)) if call.flag(f"adjoint_{key}") else x

    a, b = matrices("a"), matrices("b")
    require_shape(call["b"].stored, a.shape[:-2] + call["b"].shape[-2:], call.label("b"))
    require_equal(a.shape[-1], b.shape[-2], "the columns of a and the rows of b")
    return layers.product(ops.matmul, a, b, None, call.result)
