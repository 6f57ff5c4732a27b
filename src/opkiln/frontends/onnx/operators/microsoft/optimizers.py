"""ONNX Runtime's optimizer steps, with loss scaling, clipping and 16-bit copies of the weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft
from opkiln.frontends.onnx.operators.training import bias_correction, moving_average, scalar
from opkiln.graph import Value, dtypes
from opkiln.ops.checks import require_float, require_shape

T = TypeVar("T")


class WeightGroup(NamedTuple):
    """A weight and what belongs to it. After a step, `grad` holds the change of the weight."""

    weight: Value
    grad: Value
    first: Value
    second: Value
    narrow_weight: Value | None = None

    def in_type(self, dtype: dtypes.DType) -> list[Value]:
        """The four tensors that take part in the arithmetic."""
        for name, x in zip(("weight", "gradient", "first moment", "second moment"), self[:4], strict=True):
            if x is None:
                raise ModelError(f"the {name} is missing")
            require_float(x, f"the {name}")
            require_shape(x, self.weight.shape, f"the {name}")
        return [ops.cast(x, dtype) for x in self[:4]]

    def updated(
        self, signal: Value | None, weight: Value, delta: Value, first: Value, second: Value
    ) -> list[Value | None]:
        """The group after a step, in the order of its fields."""
        new_values = weight, delta, first, second, weight
        return [_update(signal, old, new) for old, new in zip(self, new_values, strict=True)]


@microsoft("AdamOptimizer")
def adam_optimizer(
    rate: Value,
    step: Value,
    weight: Value,
    grad: Value,
    first: Value,
    second: Value,
    narrow_weight: Value | None = None,
    loss_scale: Value | None = None,
    norm: Value | None = None,
    signal: Value | None = None,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-8,
    max_norm_clip: float = 1.0,
    do_bias_correction: int = 1,
    weight_decay_mode: int = 0,
    **reserved: float,
) -> list[Value | None]:
    if weight_decay_mode not in (0, 1):
        raise ModelError(f"weight_decay_mode must be 0 or 1, not {weight_decay_mode}")
    group = WeightGroup(weight, grad, first, second, narrow_weight)
    decay = _lambda(reserved, 0.0)
    w, g, m, v = group.in_type(dtypes.float32)
    rate = scalar(rate, w.dtype, "the learning rate")
    g = _unscaled(g, loss_scale, norm, max_norm_clip)
    m, v = moving_average(m, g, alpha), moving_average(v, g * g, beta)
    a, b = _corrections(alpha, beta, step if do_bias_correction else None, w.dtype)
    if weight_decay_mode == 0:
        delta = -rate * (m / a / (ops.sqrt(v / b) + epsilon) + w * decay)
    else:
        descent = rate * ops.sqrt(b) / a * m / (ops.sqrt(v) + epsilon)
        delta = -descent - rate * decay * (w - descent)
    weight = ops.widen(weight)
    stepped = weight + ops.cast(delta, weight.dtype)
    new_weight, change, new_first, new_second, new_narrow_weight = group.updated(signal, stepped, delta, m, v)
    return [_update(signal, step, step + 1), new_first, new_second, new_weight, change, new_narrow_weight]


@microsoft("LambOptimizer")
def lamb_optimizer(
    signal: Value | None = None,
    loss_scale: Value | None = None,
    norm: Value | None = None,
    rate: Value | None = None,
    step: Value | None = None,
    *tensors: Value,
    alpha: Sequence[float] = (),
    beta: Sequence[float] = (),
    epsilon: Sequence[float] = (),
    max_norm_clip: Sequence[float] = (),
    ratio_min: float = -math.inf,
    ratio_max: float = math.inf,
    do_bias_correction: int = 1,
    **reserved: Sequence[float],
) -> list[Value | None]:
    slots = len(WeightGroup._fields)
    if rate is None or not tensors or len(tensors) % slots not in (0, slots - 1):
        raise ModelError("expected a learning rate, and a weight, gradient and two moments in every group")
    groups = [WeightGroup(*tensors[start : start + slots]) for start in range(0, len(tensors), slots)]
    settings = zip(
        _per_group("alpha", alpha, 0.9, len(groups)),
        _per_group("beta", beta, 0.999, len(groups)),
        _per_group("lambda", _lambda(reserved, ()), 0.0, len(groups)),
        _per_group("epsilon", epsilon, 1e-6, len(groups)),
        _per_group("max_norm_clip", max_norm_clip, 1.0, len(groups)),
        strict=True,
    )
    results = [None if step is None else _update(signal, step, step + 1)]
    for group, (first_decay, second_decay, decay, floor, clip) in zip(groups, settings, strict=True):
        w, g, old_m, old_v = group.in_type(dtypes.arithmetic_type(group.weight.dtype))
        g = _unscaled(g, loss_scale, norm, clip)
        m, v = moving_average(old_m, g, first_decay), moving_average(old_v, g * g, second_decay)
        a, b = _corrections(first_decay, second_decay, step if do_bias_correction else None, w.dtype)
        direction = w * decay + m / a / (ops.sqrt(v / b) + floor)
        direction = ops.cast(ops.cast(direction, group.grad.dtype), w.dtype)
        usable = _is_finite(direction)
        direction = ops.where(usable, direction, 0)
        m, v = ops.where(usable, m, old_m), ops.where(usable, v, old_v)
        ratio = _trust_ratio(w, direction, ratio_min, ratio_max)
        delta = -scalar(rate, w.dtype, "the learning rate") * ratio * direction
        delta = ops.where(_is_finite(w + delta), delta, 0)
        results += group.updated(signal, w + delta, delta, m, v)
    return results


def _lambda(reserved: dict[str, T], default: T) -> T:
    """The attribute whose name Python does not allow for a parameter."""
    if unknown := reserved.keys() - {"lambda"}:
        raise UnsupportedError(f"attribute {min(unknown)!r} is not supported")
    return reserved.get("lambda", default)


def _per_group(name: str, values: Sequence[float], default: float, count: int) -> Sequence[float]:
    if 0 < len(values) < count:
        raise ModelError(f"attribute {name!r} has {len(values)} entries for {count} groups")
    return values[:count] or [default] * count


def _unscaled(grad: Value, loss_scale: Value | None, norm: Value | None, max_norm: float) -> Value:
    """Undoes the loss scale and clips. `norm` is that of the gradients while they are still scaled."""
    if max_norm == 0:
        raise ModelError("max_norm_clip cannot be 0")
    scale = scalar(ops.constant(1) if loss_scale is None else loss_scale, grad.dtype, "the loss scale")
    if norm is not None:
        norm = scalar(norm, grad.dtype, "the gradient norm")
        scale = ops.where(norm > scale * max_norm, norm / max_norm, scale)
    return grad / scale


def _corrections(alpha: float, beta: float, step: Value | None, dtype: dtypes.DType) -> list[Value]:
    step = ops.constant(0) if step is None else step
    return [bias_correction(decay, step, dtype) for decay in (alpha, beta)]


def _trust_ratio(weight: Value, direction: Value, low: float, high: float) -> Value:
    above, below = (ops.sqrt(ops.reduce("add", x * x)) for x in (weight, direction))
    ratio = ops.maximum(ops.minimum(above / below, high), low)
    return ops.where(ops.equal(above, 0) | ops.equal(below, 0), 1, ratio)


def _is_finite(x: Value) -> Value:
    return ops.abs(x) < math.inf


def _update(signal: Value | None, old: Value | None, new: Value) -> Value | None:
    """`new` in the type of `old`, unless the signal says to skip the step."""
    if old is None:
        return None
    require_shape(old, new.shape, "the 16-bit weight")  # the others have been checked
    new = ops.cast(new, old.dtype)
    return new if signal is None else ops.where(scalar(signal, dtypes.bool_, "the update signal"), new, old)
