"""Gradients of reductions, scans, softmax and normalisation."""

import math

from opkiln import ops
from opkiln.autodiff.reverse import Backward, rule
from opkiln.graph import Value, dtypes


@rule(ops.Reduce)
def reduce(op: ops.Reduce, backward: Backward) -> list[Value]:
    if op.function == "add":
        return [backward.grad]
    x, grad = ops.widen(backward.inputs[0]), ops.widen(backward.grad)

    def over_axes(function: str, y: Value) -> Value:
        return ops.reduce(function, y, op.axes, keepdims=True)

    if op.function == "mul":
        # The slope is the product of the other factors. Zeros cannot be divided out, so they are counted.
        factors, zeros = ops.where(ops.equal(x, 0), 1, x), ops.cast(ops.equal(x, 0), dtypes.int64)
        another_is_zero = over_axes("add", zeros) > zeros
        return [ops.where(another_is_zero, 0, grad * over_axes("mul", factors) / factors)]
    winners = ops.cast(ops.equal(x, ops.widen(backward.result)), grad.dtype)
    return [winners * (grad / over_axes("add", winners))]


def _sums_from_the_end(x: Value) -> Value:
    return ops.flip(ops.accumulate("add", ops.flip(x, -1), -1), -1)


@rule(ops.Accumulate)
def accumulate(op: ops.Accumulate, backward: Backward) -> list[Value]:
    x, grad = ops.widen(backward.inputs[0]), ops.widen(backward.grad)
    if op.function == "add":
        return [_sums_from_the_end(grad)]
    # A factor before the first zero can be divided out of the running products. For that zero, they are
    # computed again without it. Later factors have no effect.
    is_zero = ops.equal(x, 0)
    zeros = ops.accumulate("add", ops.cast(is_zero, dtypes.int64), -1)
    first_zero = is_zero & ops.equal(zeros, 1)
    without_it = _sums_from_the_end(grad * ops.accumulate("mul", ops.where(first_zero, 1, x), -1))
    before = _sums_from_the_end(grad * ops.widen(backward.result)) / ops.where(is_zero, 1, x)
    return [ops.where(first_zero, without_it, ops.where(zeros > 0, 0, before))]


@rule(ops.Softmax)
def softmax(op: ops.Softmax, backward: Backward) -> list[Value]:
    y, grad = ops.widen(backward.result), ops.widen(backward.grad)
    if op.log:
        result = grad - ops.exp(y) * ops.reduce("add", grad, [-1], keepdims=True)
    else:
        result = y * (grad - ops.reduce("add", grad * y, [-1], keepdims=True))
    if _comes_from_where(grad):
        # A wholly masked row is NaN, which attention replaces by zeros, so its gradient must be 0. Its scores
        # are all -inf. A row that is NaN for any other reason keeps its NaN gradient.
        masked = ops.equal(ops.widen(backward.inputs[0]), -math.inf)
        result = ops.where(masked & ops.equal(grad, 0), 0, result)
    return [result]


def _comes_from_where(grad: Value) -> bool:
    """Whether a `Where` follows the softmax. Only then are the scores kept for the backward pass."""
    while isinstance(grad.op, ops.View | ops.Cast):
        grad = grad.inputs[0]
    return isinstance(grad.op, ops.Where)


@rule(ops.Normalize)
def normalize(op: ops.Normalize, backward: Backward) -> list[Value]:
    x, y, grad = map(ops.widen, (backward.inputs[0], backward.result, backward.grad))

    def mean(z: Value) -> Value:
        return ops.mean(z, [-1], keepdims=True)

    along_y = y * mean(grad * y)
    if op.center:
        x, grad = x - mean(x), grad - mean(grad)
    return [(grad - along_y) * (1 / ops.sqrt(mean(x * x) + op.epsilon))]
