"""Activations and normalisations."""

from functools import partial

from opkiln import ops
from opkiln.frontends.mobile import spatial
from opkiln.frontends.mobile.tensors import RELU, RELU1, RELU6, Bounds, Tensor
from opkiln.frontends.nnapi.operands import FLOAT, QUANT8, REALS
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.graph import dtypes


def _check_output_range(low: int, high: int, operands: DeclaredOperands) -> None:
    """A function whose values lie in a fixed range has a fixed quantization, which spans it."""
    output = operands.operand("output")
    if output.type in QUANT8:
        scale = (high - low) / 256
        zero_point = int(dtypes.finite_range(output.dtype)[0] - low / scale)
        operands.require_quantization("output", scale, zero_point)


ZERO_TO_ONE = partial(_check_output_range, 0, 1)
MINUS_ONE_TO_ONE = partial(_check_output_range, -1, 1)


def clamp(bounds: Bounds, call: NnapiCall) -> Tensor:
    return call["input"].recoded(call.result, bounds)


for name, bounds in {"RELU": RELU, "RELU1": RELU1, "RELU6": RELU6}.items():
    operation(name, "input:T[0-4] -> output:same", T=REALS)(partial(clamp, bounds))


@operation("LOGISTIC", "input:T[0-4] -> output:T", check=ZERO_TO_ONE, T=REALS)
def logistic(call: NnapiCall) -> Tensor:
    return call.result.encode(ops.sigmoid(call["input"].real))


@operation("TANH", "input:T[0-4] -> output:T", check=MINUS_ONE_TO_ONE, T=REALS)
def tanh(call: NnapiCall) -> Tensor:
    return call.result.encode(ops.tanh(call["input"].real))


@operation("HARD_SWISH", "input:T -> output:T", T=REALS)
def hard_swish(call: NnapiCall) -> Tensor:
    x = call["input"].real
    return call.result.encode(x * ops.clip(x + 3, 0, 6) / 6)


@operation("ELU", "input:T alpha:float -> output:T", T=FLOAT)
def elu(call: NnapiCall) -> Tensor:
    x = call["input"].real
    return call.result.encode(ops.where(x < 0, call["alpha"].real * ops.expm1(x), x))


@operation("PRELU", "input:T alpha:T -> output:T", T=REALS)
def prelu(call: NnapiCall) -> Tensor:
    x = call["input"].real
    return call.result.encode(ops.where(x < 0, call["alpha"].real * x, x))


@operation("SOFTMAX", "input:T[1-4] beta:float | axis:int -> output:T", check=ZERO_TO_ONE, T=REALS)
def softmax(call: NnapiCall, log: bool = False) -> Tensor:
    x, beta = call["input"].real, call.number("beta")
    if not beta > 0:
        raise call.error("beta", f"holds {beta}; expected a positive number")
    return call.result.encode(ops.softmax(x * beta, call.axis("axis", x.rank), log))


operation("LOG_SOFTMAX", "input:T beta:float axis:int -> output:T", T=FLOAT)(partial(softmax, log=True))


@operation("L2_NORMALIZATION", "input:T[1-4] | axis:int -> output:T", check=MINUS_ONE_TO_ONE, T=REALS)
def l2_normalization(call: NnapiCall) -> Tensor:
    x = call["input"]
    return spatial.l2_normalize(x, call.result, call.axis("axis", x.rank))


@operation(
    "LOCAL_RESPONSE_NORMALIZATION",
    "input:T[1-4] radius:int bias:float alpha:float beta:float | axis:int -> output:T",
    T=FLOAT,
)
def local_response_normalization(call: NnapiCall) -> Tensor:
    x, radius = call["input"], call.integer("radius", at_least=0)
    bias, alpha, beta = (call[key].real for key in ("bias", "alpha", "beta"))
    return spatial.local_response_norm(x, radius, bias, alpha, beta, call.axis("axis", x.rank))


@operation(
    "INSTANCE_NORMALIZATION",
    "input:T[4] gamma:float beta:float epsilon:float layout:bool -> output:T",
    T=FLOAT,
)
def instance_normalization(call: NnapiCall) -> Tensor:
    planes = ops.move_axis(call.image().real, -1, 1)
    normal = ops.relabel(ops.normalize(ops.flatten(planes, 2), call.number("epsilon")), planes.shape)
    scaled = ops.move_axis(normal, 1, -1) * call["gamma"].real + call["beta"].real
    return call.laid_out(call.result.encode(scaled))
