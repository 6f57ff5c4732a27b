"""Gradients of a model's output, and a check of them against central differences."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opkiln import autodiff, ops
from opkiln.errors import GradientError, InputError
from opkiln.frontends.onnx.model import OnnxModel
from opkiln.graph import Value, dtypes
from opkiln.session.feeds import unknown_name
from opkiln.session.inference import make_backend
from opkiln.session.options import SessionOptions
from opkiln.session.program import Program
from opkiln.session.request import Feeds
from opkiln.train.float64 import in_float64, widened
from opkiln.train.objective import FedInputs, open_onnx, output_name
from opkiln.train.trainable import default_trainable


class ValueAndGrad:
    def __init__(
        self,
        model: OnnxModel,
        output: str | None,
        wrt: Sequence[str] | None,
        backend: str,
        options: SessionOptions,
    ) -> None:
        self.model, self.output = model, output_name(model, output)
        if wrt is None:
            wrt = _default_wrt(model)
        elif isinstance(wrt, str):
            wrt = [wrt]
        self.wrt = list(dict.fromkeys(wrt))
        types = {arg.name: arg.dtype for arg in model.inputs}
        types |= {name: x.dtype for name, x in model.graph.initializers.items()}
        for name in self.wrt:
            if name not in types:
                raise unknown_name("input or initializer", name, list(types)[:8], types)
            if (dtype := types[name]) is None or not dtypes.is_float(dtype):
                raise InputError(f"{name!r} is not a floating-point tensor, so it has no gradient")
        self._backend = make_backend(backend, options)
        self._programs: dict[tuple[FedInputs, bool], Program] = {}

    def __call__(self, feeds: Feeds) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        value, *grads = self.run(feeds)
        return value, dict(zip(self.wrt, grads, strict=True))

    def run(self, feeds: Feeds, perturbed: Feeds | None = None) -> list[np.ndarray]:
        """The value and the gradients. If `perturbed` replaces some of `wrt`, only the value."""
        fed = FedInputs.of(self.model, feeds)
        stored = {name: self.model.graph.initializers[name] for name in self.wrt if name not in feeds}
        arrays = dict(zip(fed.names, fed.arrays(feeds), strict=True)) | stored | dict(perturbed or {})
        wants_gradients = not perturbed
        key = fed, wants_gradients
        if key not in self._programs:
            declared = [*fed.shapes, *(x.shape for x in stored.values())]
            wrt = self.wrt if wants_gradients else []
            # A bound method would make a cycle, which keeps the weights until the collector runs.
            lower = partial(_lower, self.model, self.output, self.objective, list(arrays), wrt)
            self._programs[key] = Program(self._backend, lower, declared, self._backend.keeps_float32)
        return self._programs[key](list(arrays.values()))

    @staticmethod
    def objective(result: Value) -> Value:
        return ops.cast(ops.reduce("add", ops.widen(result)), result.dtype)


def _lower(
    model: OnnxModel,
    output: str,
    objective: Callable[[Value], Value],
    names: list[str],
    wrt: list[str],
    inputs: list[Value],
) -> list[Value]:
    values = dict(zip(names, inputs, strict=True))
    (result,) = model.lower(values, [output])
    if not dtypes.is_float(result.dtype):
        source = result.node.source if result.node else None
        raise InputError(f"{output!r} is not a floating-point tensor, so it has no gradient").at(source)
    total, variables = objective(result), {name: values[name] for name in wrt}
    autodiff.require_paths(total, variables)
    return [total, *autodiff.gradients([(total, ops.constant(1, total.dtype))], list(variables.values()))]


def _default_wrt(model: OnnxModel) -> list[str]:
    return [
        *(arg.name for arg in model.inputs if arg.dtype is not None and dtypes.is_float(arg.dtype)),
        *default_trainable(model.graph),
    ]


def value_and_grad(
    model: Any,
    output: str | None = None,
    wrt: Sequence[str] | None = None,
    *,
    backend: str = "cpu",
    options: SessionOptions | None = None,
) -> ValueAndGrad:
    """A function from feeds to (the sum of `output`, its gradients by name).

    `wrt` names inputs or initializers: by default the float inputs and the model's weights.
    """
    return ValueAndGrad(open_onnx(model), output, wrt, backend, options or SessionOptions())


class _WeightedSum(ValueAndGrad):
    """Weighs the output unevenly: a plain sum has no gradient through a softmax, right or wrong."""

    @staticmethod
    def objective(result: Value) -> Value:
        weights = ops.sin(ops.cast(ops.iota(result.size), dtypes.float64) * 1.7 + 1)
        return ops.reduce("add", ops.cast(ops.flatten(result), dtypes.float64) * weights)


_MAX_ONE_BY_ONE = 32
"""A tensor with more elements is checked along a few random directions instead."""


def gradcheck(
    model: Any,
    feeds: Feeds,
    output: str | None = None,
    wrt: Sequence[str] | None = None,
    *,
    step: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    backend: str = "cpu",
) -> bool:
    """Raises `GradientError` unless the gradients match central differences. All floats are made float64."""
    function = _WeightedSum(in_float64(open_onnx(model)), output, wrt, backend, SessionOptions())
    feeds = {name: widened(x) for name, x in feeds.items()}
    _, grads = function(feeds)
    for name, grad in grads.items():
        point = np.asarray(feeds[name]) if name in feeds else function.model.graph.initializers[name]
        for place, direction in _directions(point.shape):
            above, below = (
                function.run(feeds, {name: np.asarray(point + h * direction)})[0] for h in (step, -step)
            )
            measured, claimed = (above - below) / (2 * step), (grad * direction).sum()
            if not abs(claimed - measured) <= atol + rtol * abs(measured):
                raise GradientError(
                    f"the gradient of {name!r} {place} is {claimed:.8g}, but differences give {measured:.8g}"
                )
    return True


def _directions(shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    size = int(np.prod(shape))
    if size <= _MAX_ONE_BY_ONE:
        for index, unit in zip(np.ndindex(shape), np.eye(size), strict=True):
            yield f"at {list(index)}", unit.reshape(shape)
        return
    for direction in np.random.default_rng(0).standard_normal((4, *shape)):
        yield "along a random direction", direction / np.linalg.norm(direction)
