"""The domain ai.onnx.preview.training: gradients and optimizer steps as nodes of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from opkiln import autodiff, ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import Value, dtypes
from opkiln.ops.checks import require_equal, require_float

training = partial(operator, domain="ai.onnx.preview.training")


@training("Gradient")
def gradient(
    *point: Value | None, xs: Sequence[str], y: str, zs: Sequence[str] = (), node: NodeContext
) -> list[Value | None]:
    """Lowers the part of the graph that leads to `y` again, with `point` in place of `xs` and `zs`."""
    names = [*xs, *zs]
    values = {name: x for name, x in zip(names, point, strict=False) if x is not None}
    if not len(values) == len(names) == len(point):
        raise ModelError(f"xs and zs must name a different tensor for each of the {len(point)} inputs")
    if unknown := set(names) - node.graph.names - node.given.keys():
        raise ModelError(f"the graph has no tensor {min(unknown)!r}")
    wrt = {name: autodiff.distinct(values[name]) for index, name in enumerate(xs) if node.wants(index)}
    # This node is left out, so that a `y` which depends on it is an error instead of endless recursion.
    nodes = [
        replace(other, outputs=["" if name in values else name for name in other.outputs])
        for other in node.graph.nodes
        if other is not node.syntax
    ]
    (result,) = node.scope.lower(replace(node.graph, nodes=nodes), {**node.given, **values, **wrt}, [y])
    for name, x in [(y, result), *wrt.items()]:
        require_float(x, f"a gradient that involves {name!r}")
    autodiff.require_paths(result, wrt)
    grads = autodiff.gradients([(result, ops.full(result.shape, 1, result.dtype))], list(wrt.values()))
    grads_by_name = dict(zip(wrt, grads, strict=True))
    return [grads_by_name.get(name) for name in xs]


@training("Momentum")
def momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f"unknown mode {mode!r}")
    started = scalar(step, dtypes.int64, "the step") > 0

    def update(rate: Value, x: Value, grad: Value, velocity: Value) -> list[Value]:
        velocity = velocity * alpha + ops.where(started, grad * beta, grad)
        direction = grad + velocity * alpha if mode == "nesterov" else velocity
        return [x - rate * direction, velocity]

    return _update_each(update, rate, tensors, 3, norm_coefficient)


@training("Adagrad")
def adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(rate: Value, x: Value, grad: Value, squares: Value) -> list[Value]:
        rate /= scalar(step, x.dtype, "the step") * decay_factor + 1
        squares += grad * grad
        return [x - rate * grad / (ops.sqrt(squares) + epsilon), squares]

    return _update_each(update, rate, tensors, 3, norm_coefficient)


@training("Adam")
def adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(rate: Value, x: Value, grad: Value, first: Value, second: Value) -> list[Value]:
        first, second = moving_average(first, grad, alpha), moving_average(second, grad * grad, beta)
        rate *= ops.sqrt(bias_correction(beta, step, x.dtype)) / bias_correction(alpha, step, x.dtype)
        x -= rate * first / (ops.sqrt(second) + epsilon)
        return [x * (1 - norm_coefficient_post), first, second]

    return _update_each(update, rate, tensors, 4, norm_coefficient)


def _update_each(
    update: Callable[..., list[Value]], rate: Value, tensors: Sequence[Value], kinds: int, decay: float
) -> list[Value]:
    """`tensors` holds all the weights, then all their gradients, then each kind of state. So do results."""
    count, extra = divmod(len(tensors), kinds)
    if extra or not count or any(x is None for x in tensors):
        raise ModelError(f"expected a rate, a step and {kinds} inputs for each weight")
    results = []
    for index in range(count):
        group = tensors[index::count]
        require_float(group[0], "an optimizer")
        dtype = dtypes.arithmetic_type(group[0].dtype)
        x, grad, *state = (ops.cast(x, dtype) for x in group)
        new = update(scalar(rate, dtype, "the learning rate"), x, grad + x * decay, *state)
        results.append([ops.cast(x, old.dtype) for x, old in zip(new, [group[0], *group[2:]], strict=True)])
    return [x for kind in zip(*results, strict=True) for x in kind]


def scalar(x: Value, dtype: dtypes.DType, what: str) -> Value:
    """A tensor of one element, with rank 0."""
    require_equal(x.size, 1, f"the size of {what}")
    return ops.cast(ops.reshape(x, ()), dtype)


def moving_average(old: Value, sample: Value, decay: float) -> Value:
    return old * decay + sample * (1 - decay)


def bias_correction(decay: float, step: Value, dtype: dtypes.DType) -> Value:
    """`1 - decay ** step`, or 1 before the first step. In float64, as the two are nearly equal."""
    step = scalar(step, dtypes.float64, "the step")
    return ops.cast(ops.where(step > 0, 1 - ops.pow(ops.constant(decay, step.dtype), step), 1), dtype)
