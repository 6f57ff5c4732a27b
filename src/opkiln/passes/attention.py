"""Recognises attention, so that a back end can keep the scores in cache:

    softmax(adjust(q @ kT)) @ v

`adjust` is any run of scalings, added biases and masks. Scalings of `q` and `k` themselves join it.
"""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.graph import DType, Node, Op, TensorType, Value, current, dtypes
from opkiln.graph.rewrite import Uses
from opkiln.passes.matching import operands_of, with_number


@dataclass(frozen=True)
class Attention(Op):
    """(q, k, v, *operands of the adjustments). `k` is `[..., keys, depth]`, and all have one rank."""

    adjustments: tuple[str, ...]
    """In order: "mul" and "add" take one operand; "keep" and "drop" a mask, then what replaces a score."""
    zero_nan: bool
    """Whether a row of weights that is NaN, as a wholly masked one is, counts as zeros."""

    def infer(self, q: Value, k: Value, v: Value, *operands: Value) -> TensorType:
        columns = zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True)
        batch = tuple(next((dim for dim in column if dim != 1), 1) for column in columns)
        return TensorType(q.dtype, (*batch, q.shape[-2], v.shape[-1]))

    def reference(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        scores, rest = q @ k.swapaxes(-1, -2), iter(operands)
        for adjustment in self.adjustments:
            if adjustment in ("mul", "add"):
                scores = ops.Elementwise(adjustment).reference(scores, next(rest))
            else:
                scores = np.where(next(rest) == (adjustment == "keep"), scores, next(rest))
        weights = ops.Softmax().reference(scores)
        return (np.where(np.isnan(weights), 0, weights) if self.zero_nan else weights) @ v


def recognise_attention(node: Node, uses: Uses, types: tuple[DType, ...] = (dtypes.float32,)) -> Value | None:
    """A back end that asks for narrower types must round as the model does."""
    if node.is_constant or not isinstance(node.op, ops.MatMul) or node.output.dtype not in types:
        return None
    weights, v = node.inputs
    softmax = _before_zeroing_nan(weights, uses) or weights
    if softmax.op != ops.Softmax() or uses[weights] != 1 or not (found := _unwind(softmax.inputs[0], uses)):
        return None
    product, adjustments = found
    (q, q_scale), (keys, k_scale) = (
        _unscaled(x, uses) if x.dtype == dtypes.float32 else (x, 1) for x in product.inputs
    )
    if keys.is_constant or v.is_constant or not q.rank == keys.rank == v.rank:
        return None  # stored operands are better packed once
    if q_scale * k_scale != 1:
        adjustments.insert(0, ("mul", [ops.constant(q_scale * k_scale, dtypes.float32)]))
    builder = current()
    builder.sources = tuple(
        source for x in (product, softmax, node.output) if x.node for source in x.node.sources
    )
    op = Attention(tuple(name for name, _ in adjustments), zero_nan=softmax is not weights)
    return builder.apply(
        op, q, ops.move_axis(keys, -1, -2), v, *(x for _, operands in adjustments for x in operands)
    )


def _before_zeroing_nan(weights: Value, uses: Uses) -> Value | None:
    """`x`, for `where(isnan(x), 0, x)`, which PyTorch exports after the softmax."""
    if isinstance(weights.op, ops.Where):
        test, zero, x = weights.inputs
        is_nan = [operands_of(y, "equal") for y in operands_of(test, "not")] == [(x, x)]
        if is_nan and ops.known_scalar(zero) == 0 and uses[x] == 2 and uses[test] == 1:
            return x
    return None


def _unwind(scores: Value, uses: Uses, depth: int = 6) -> tuple[Value, list[tuple[str, list[Value]]]] | None:
    """The product that the scores start from, and what is done to it."""
    if uses[scores] != 1 or depth == 0:
        return None
    if isinstance(scores.op, ops.MatMul):
        return scores, []
    candidates: list[tuple[Value, str, list[Value]]] = []
    if isinstance(scores.op, ops.Where):
        mask, kept, dropped = scores.inputs
        candidates = [(kept, "keep", [mask, dropped]), (dropped, "drop", [mask, kept])]
    elif scores.op in (ops.Elementwise("add"), ops.Elementwise("mul")):
        candidates = [(x, scores.op.name, [other]) for x, other in (scores.inputs, scores.inputs[::-1])]
    elif (quotient := with_number(scores, "div"))[0] is not None and _is_moderate(quotient[1]):
        candidates = [(scores.inputs[0], "mul", [1 / ops.widen(scores.inputs[1])])]
    for x, name, operands in candidates:
        if x.shape == scores.shape and (found := _unwind(x, uses, depth - 1)):
            return found[0], [*found[1], (name, operands)]
    return None


def _unscaled(x: Value, uses: Uses) -> tuple[Value, float]:
    """`x` as another value times a number. The scaling may lie behind views."""
    if uses[x] == 1 and not x.is_constant:
        inner, number = with_number(x, "mul")
        if inner is not None and _is_moderate(number):
            return inner, number or 1
        if isinstance(x.op, ops.View):
            inner, scale = _unscaled(x.inputs[0], uses)
            return current().apply(x.op, inner), scale
    return x, 1


def _is_moderate(number: float | None) -> bool:
    """Whether scaling by it earlier or later can neither overflow nor vanish for ordinary data."""
    return number is not None and 2**-12 < abs(number) < 2**12
