"""Recognises attention, so that a back end can keep the scores in cache:

    softmax(adjust(q @ kT)) @ v

`adjust` is any run of scalings, added biases and masks. A scaling of `k` moves to `q`.
"""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.graph import DType, Node, Op, TensorType, Value, current, dtypes
from opkiln.graph.rewrite import Uses
from opkiln.passes.matching import operands_of, peel_views, through_views, with_number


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
    q, keys = _with_scale_on_queries(product.inputs[0], product.inputs[1], uses)
    if keys.is_constant or v.is_constant or not q.rank == keys.rank == v.rank:
        return None  # stored operands are better packed once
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


def _with_scale_on_queries(q: Value, keys: Value, uses: Uses) -> tuple[Value, Value]:
    """Queries are packed anyway, and can be scaled on the way, while keys are best read where they lie.

    The scale stays ahead of the product, which the model may have put it there to keep finite.
    """
    (plain_q, q_scale), (plain_keys, k_scale) = _unscaled(q, uses), _unscaled(keys, uses)
    return (q, keys) if q_scale * k_scale == 1 else (plain_q * (q_scale * k_scale), plain_keys)


def _unscaled(x: Value, uses: Uses) -> tuple[Value, float]:
    """`x` as another value times a number that shrinks it. The scaling may lie behind views."""
    scaled, views = peel_views(x)
    inner, number = with_number(scaled, "mul")
    if x.dtype != dtypes.float32 or x.is_constant or any(uses[y] != 1 for y in (scaled, *views)):
        return x, 1
    if inner is None or number is None or not _is_moderate(number) or abs(number) > 1:
        return x, 1
    return through_views(inner, views), number


def _is_moderate(number: float | None) -> bool:
    """Whether it is so far from the ends of the range that its reciprocal, or its square, is too."""
    return number is not None and 2**-12 < abs(number) < 2**12
