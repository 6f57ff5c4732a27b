"""Losses over class labels."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ranks import require_rank_at_least
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Value
from opkiln.ops.checks import require_float, require_shape
from opkiln.ops.indexing import as_indices


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    log_probabilities: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Value:
    require_float(log_probabilities, "a loss")
    if reduction not in ("none", "sum", "mean"):
        raise ModelError(f"unknown reduction {reduction!r}")
    require_rank_at_least(log_probabilities, 2, "the input")
    batch, classes, *space = log_probabilities.shape
    require_shape(labels, (batch, *space), "the labels")
    labels = as_indices(labels)
    counted = ops.constant(True) if ignore_index is None else ~ops.equal(labels, ignore_index)
    labels = ops.where(counted, labels, 0)
    labels = ops.require(labels, (labels >= 0) & (labels < classes), "the label {} is out of range")
    picked = ops.widen(ops.squeeze(ops.take_along_axis(log_probabilities, ops.unsqueeze(labels, 1), 1), 1))
    if weights is None:
        shares = ops.full(labels.shape, 1, picked.dtype)
    else:
        require_shape(weights, (classes,), "the weights")
        shares = ops.widen(ops.take(weights, labels))
    loss = ops.where(counted, -picked * shares, 0)
    if reduction != "none":
        loss = ops.reduce("add", loss)
    if reduction == "mean":
        loss /= ops.reduce("add", ops.where(counted, shares, 0))
    return ops.cast(loss, log_probabilities.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> list[Value]:
    log_probabilities = ops.softmax(ops.widen(scores), 1, log=True)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return [ops.cast(loss, scores.dtype), ops.cast(log_probabilities, scores.dtype)]
