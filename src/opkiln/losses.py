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
        if self.reduction == "none":
            return losses
        return ops.mean(losses) if self.reduction == "mean" else ops.reduce("add", losses)


def _long_axes(x: Value) -> list[int]:
    """Its sizes in this call, without those that are 1."""
    return [size for size in map(dims.example, x.shape) if size != 1]


def _target_like(output: Value, target: Value) -> Value:
    """The target may lack axes of length 1. It never broadcasts, which would train on the wrong pairs."""
    is_numeric = dtypes.is_number(target.dtype) or target.dtype == dtypes.bool_
    if _long_axes(target) != _long_axes(output) or not is_numeric:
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
        error = output - _target_like(output, target)
        return self._reduce(error * error)


@dataclass(frozen=True, kw_only=True)
class BCE(Loss):
    """Binary cross-entropy. The output is read as logits, unless the model ends in a sigmoid."""

    def __call__(self, output: Value, target: Value) -> Value:
        x, target = _logits_behind(output, ops.Elementwise("sigmoid")), _target_like(output, target)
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
            terms = ops.where(ops.equal(target, 0), 0, -scores * _target_like(output, target))
            if weights is not None:
                terms *= ops.along(weights, axis, output.rank)
            return self._reduce(ops.reduce("add", terms, [axis]))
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
        last = output.rank - 1
        candidates = [min(1, last), last] if self.axis is None else [self.axis % output.rank]
        for axis in candidates:
            if dtypes.is_float(target.dtype):
                fits = given == sizes
            else:  # labels lack the axis of the classes, or have 1 there
                before, after = sizes[:axis], sizes[axis + 1 :]
                fits = given in ([*before, *after], [*before, 1, *after])
            if fits:
                _guard_other_axes(output, target, axis)
                return axis
        raise InputError(
            f"the target is {target.dtype.name} {given}; for an output of shape {sizes}, "
            "expected integer labels without the axis of the classes, or probabilities of that shape"
        )


def _guard_other_axes(output: Value, target: Value, class_axis: int) -> None:
    """Ties the plan to calls in which output and target agree along the other axes, as they do now."""
    expected = output.shape[:class_axis] + output.shape[class_axis + 1 :]
    given = target.shape
    if target.rank == output.rank:
        given = given[:class_axis] + given[class_axis + 1 :]
    for a, b in zip(given, expected, strict=True):
        current().guards.equal(a, b)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(NLL):
    """Softmax cross-entropy. The output is read as logits, unless the model ends in a softmax."""

    def _log_probabilities(self, output: Value, axis: int) -> Value:
        return ops.softmax(_logits_behind(output, ops.Softmax()), axis, log=True)


def _logits_behind(output: Value, last: ops.Softmax | ops.Elementwise) -> Value:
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
