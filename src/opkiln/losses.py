"""Losses: functions from a model's output and a target to a scalar."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln import ops
from opkiln.errors import InputError
from opkiln.frontends.onnx.operators.losses import negative_log_likelihood_loss
from opkiln.graph import Value, current, dims, dtypes
from opkiln.ops.checks import require_shape, spell


@dataclass(frozen=True, kw_only=True)
class Loss:
    reduction: str = "mean"
    """"mean" or "sum". With "none" a step returns each element's loss, and trains on their sum."""

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise InputError(f"a reduction is 'mean', 'sum' or 'none', not {self.reduction!r}")

    def __call__(self, output: Value, target: Value) -> Value:
        raise NotImplementedError

    def _reduce(self, losses: Value) -> Value:
        return (
            losses
            if self.reduction == "none"
            else ops.mean(losses)
            if self.reduction == "mean"
            else ops.reduce("add", losses)
        )


def _like(output: Value, target: Value) -> Value:
    """The target may lack axes of length 1. It never broadcasts, which would train on the wrong pairs."""
    long = [[dim for dim in x.shape if dim != 1] for x in (output, target)]
    sizes = [[n for n in map(dims.example, shape) if n != 1] for shape in long]
    if sizes[0] != sizes[1] or (not dtypes.is_number(target.dtype) and target.dtype != dtypes.bool_):
        raise InputError(
            f"the target is {target.dtype.name} {spell(target.shape)}; "
            f"expected numbers of shape {spell(output.shape)}"
        )
    if target.rank == output.rank:
        require_shape(target, output.shape, "the target")
    return ops.cast(ops.reshape(target, output.shape), output.dtype)


@dataclass(frozen=True, kw_only=True)
class MSE(Loss):
    def __call__(self, output: Value, target: Value) -> Value:
        error = output - _like(output, target)
        return self._reduce(error * error)


@dataclass(frozen=True, kw_only=True)
class BCE(Loss):
    """Binary cross-entropy. The output is read as logits, unless the model ends in a sigmoid."""

    def __call__(self, output: Value, target: Value) -> Value:
        x, target = _before(output, ops.Elementwise("sigmoid")), _like(output, target)
        target = ops.require(
            target, (target >= 0) & (target <= 1), "a target of the bce loss is not between 0 and 1"
        )
        # `where`, since the usual max(x, 0) and abs(x) would get the gradient at exactly 0 wrong.
        positive = x > 0
        return self._reduce(
            ops.where(positive, x, 0) - x * target + ops.log1p(ops.exp(ops.where(positive, -x, x)))
        )


@dataclass(frozen=True, kw_only=True)
class NLL(Loss):
    """Negative log-likelihood of log-probabilities. The target holds class numbers, or probabilities."""

    weights: Sequence[float] | None = None
    """One for each class."""
    ignore_index: int | None = -100
    axis: int | None = None
    """Of the classes. By default 1, or the last if only that fits the target's shape."""

    def __call__(self, output: Value, target: Value) -> Value:
        axis = self._class_axis(output, target)
        scores = self._log_probabilities(output, axis)
        weights = None if self.weights is None else ops.constant(self.weights, output.dtype)
        if dtypes.is_float(target.dtype):
            terms = ops.where(ops.equal(target, 0), 0, -scores * _like(output, target))
            return self._reduce(
                ops.reduce(
                    "add", terms if weights is None else terms * ops.along(weights, axis, output.rank), [axis]
                )
            )
        labels = ops.squeeze(target, axis) if target.rank == output.rank else target
        rows = ops.flatten(ops.move_axis(scores, axis, -1), 0, -1)
        losses = negative_log_likelihood_loss(
            rows, ops.flatten(labels), weights, reduction=self.reduction, ignore_index=self.ignore_index
        )
        return ops.reshape(losses, labels.shape) if self.reduction == "none" else losses

    def _log_probabilities(self, output: Value, axis: int) -> Value:
        return output

    def _class_axis(self, output: Value, target: Value) -> int:
        sizes, given = (list(map(dims.example, x.shape)) for x in (output, target))
        for axis in (
            (min(1, output.rank - 1), output.rank - 1) if self.axis is None else (self.axis % output.rank,)
        ):
            others = sizes[:axis] + sizes[axis + 1 :]
            if given in (
                [sizes] if dtypes.is_float(target.dtype) else [others, [*sizes[:axis], 1, *sizes[axis + 1 :]]]
            ):
                kept = (
                    target.shape
                    if target.rank < output.rank
                    else target.shape[:axis] + target.shape[axis + 1 :]
                )
                all(map(current().guards.equal, kept, output.shape[:axis] + output.shape[axis + 1 :]))
                return axis
        raise InputError(
            f"the target is {target.dtype.name} {given}; for an output of shape {sizes}, "
            "expected integer labels without the axis of the classes, or probabilities of that shape"
        )


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(NLL):
    """Softmax cross-entropy. The output is read as logits, unless the model ends in a softmax."""

    def _log_probabilities(self, output: Value, axis: int) -> Value:
        return ops.softmax(_before(output, ops.Softmax()), axis, log=True)


def _before(output: Value, last: ops.Softmax | ops.Elementwise) -> Value:
    """The logits, if `output` is made of them by `last` and then only rearranged; otherwise `output`."""
    x, rearrangements = output, []
    while isinstance(x.op, ops.View | ops.Cast):
        rearrangements.append(x.op)
        x = x.inputs[0]
    if x.op != last:
        return output
    logits = x.inputs[0]
    for op in reversed(rearrangements):
        logits = current().apply(op, logits)
    return logits


BY_NAME: dict[str, Loss] = {"cross_entropy": CrossEntropy(), "nll": NLL(), "bce": BCE(), "mse": MSE()}
