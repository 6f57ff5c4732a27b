"""The activation functions that recurrent operators name in their attributes."""

from collections.abc import Callable, Sequence
from functools import partial

from opkiln import ops
from opkiln.errors import UnsupportedError
from opkiln.frontends.onnx.operators.activations import softplus
from opkiln.graph import Value

Activation = Callable[[Value], Value]

_FUNCTIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (lambda x: x / (1 + ops.abs(x)), ()),
    "softplus": (softplus, ()),
    "leakyrelu": (lambda alpha, x: ops.where(x > 0, x, x * alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: ops.where(x < alpha, 0, x), (1.0,)),
    "elu": (lambda alpha, x: ops.where(x > 0, x, ops.expm1(x) * alpha), (1.0,)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
"""Each function, with the defaults of the parameters that it takes: none, alpha, or alpha and beta."""


def read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Only a function that has an alpha or a beta uses up the next one."""
    supplies = iter(alphas), iter(betas)
    activations: list[Activation] = []
    for name in names:
        if name.lower() not in _FUNCTIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _FUNCTIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        activations.append(partial(function, *parameters))
    return activations
