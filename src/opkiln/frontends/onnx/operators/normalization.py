"""Normalisation: over features, channels, groups of channels, or the batch."""

from collections.abc import Sequence
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ranks import require_rank_at_least
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import Dim, DType, Value, current, dtypes
from opkiln.ops.checks import normalize_axis, require_equal, require_float, require_shape
from opkiln.ops.views import align

_STASH_TYPES = {1: dtypes.float32, 10: dtypes.float16, 11: dtypes.float64, 16: dtypes.bfloat16}


def _stash_dtype(stash_type: int) -> DType:
    if stash_type not in _STASH_TYPES:
        raise ModelError(f"stash_type {stash_type} is not a floating-point type")
    return _STASH_TYPES[stash_type]


def _working_copy(x: Value, stash_type: int = 1) -> Value:
    """`x` at the precision of the statistics: what the model asks for, and never less than its own."""
    require_float(x, "normalisation")
    return ops.cast(x, dtypes.float64) if _stash_dtype(stash_type) == dtypes.float64 else ops.widen(x)


def _normalize_from(x: Value, axis: int, epsilon: float, center: bool = True) -> Value:
    """Over all axes from `axis` on."""
    return ops.relabel(ops.normalize(ops.flatten(x, axis), epsilon, center), x.shape)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Mean and variance, in two passes: `E[x²] - E[x]²` cancels when the mean is large."""
    mean = ops.mean(x, axes, keepdims=True)
    deviation = x - mean
    return mean, ops.mean(deviation * deviation, axes, keepdims=True)


def _rescale(x: Value, scale: Value, bias: Value | None = None) -> Value:
    def fitted(parameter: Value) -> Value:
        ops.broadcast_to(parameter, x.shape)  # only the parameter may be stretched
        return align(ops.cast(parameter, x.dtype), x.shape)

    y = x * fitted(scale)
    return y if bias is None else y + fitted(bias)


def _on_axis_1(parameter: Value, x: Value, what: str) -> Value:
    """One value for each channel of `x`, ready to broadcast."""
    require_rank_at_least(x, 2, "the input")
    require_shape(parameter, (x.shape[1],), what)
    return ops.along(ops.cast(parameter, x.dtype), 1, x.rank)


def _rescale_channels(x: Value, scale: Value, bias: Value) -> Value:
    return x * _on_axis_1(scale, x, "the scale") + _on_axis_1(bias, x, "the bias")


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axis, wide = normalize_axis(axis, x.rank), _working_copy(x, stash_type)
    y = ops.cast(_rescale(_normalize_from(wide, axis, epsilon), scale, bias), x.dtype)
    mean, variance = _moments(wide, range(axis, x.rank))
    inverse_deviation = 1 / ops.sqrt(variance + epsilon)
    stash = _stash_dtype(stash_type)
    return [y, ops.cast(mean, stash), ops.cast(inverse_deviation, stash)]


@operator("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = _normalize_from(_working_copy(x, stash_type), normalize_axis(axis, x.rank), epsilon, center=False)
    return ops.cast(_rescale(ops.cast(y, dtypes.arithmetic_type(scale.dtype)), scale), scale.dtype)


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    """In training: the result, the new running mean and variance, and the batch's own."""
    wide = _working_copy(ops.unsqueeze(x, 1) if x.rank == 1 else x)
    named = {"the scale": scale, "the bias": bias, "the mean": mean, "the variance": variance}
    gain, shift, center, spread = (_on_axis_1(value, wide, what) for what, value in named.items())
    if not training_mode:
        gain = gain / ops.sqrt(spread + epsilon)
        return [ops.relabel(ops.cast(wide * gain + (shift - center * gain), x.dtype), x.shape)]
    batch_mean, batch_variance = _moments(wide, [0, *range(2, wide.rank)])
    y = (wide - batch_mean) * (gain / ops.sqrt(batch_variance + epsilon)) + shift
    statistics = (
        center * momentum + batch_mean * (1 - momentum),
        spread * momentum + batch_variance * (1 - momentum),
        batch_mean,
        batch_variance,
    )
    return [
        ops.relabel(ops.cast(y, x.dtype), x.shape),
        *(ops.flatten(ops.cast(statistic, mean.dtype)) for statistic in statistics),
    ]


@operator("BatchNormalization", since=7)
def batch_normalization_7(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    node: NodeContext,
) -> list[Value]:
    """Asking for statistics means training. Without `spatial`, every cell is a channel of its own."""
    parameters = [scale, bias, mean, variance]
    if not spatial:
        parameters = [ops.flatten(parameter) for parameter in parameters]
    y, *statistics = batch_normalization(
        x if spatial else ops.flatten(x, 1),
        *parameters,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=node.wants_extra_outputs,
    )
    return [ops.relabel(y, x.shape), *(ops.relabel(statistic, mean.shape) for statistic in statistics)]


@operator("BatchNormalization", rest=[batch_normalization_7])
def batch_normalization_1(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    is_test: int = 0,
    spatial: int = 1,
    node: NodeContext,
    **attributes: Any,
) -> list[Value]:
    """The outputs tell training from inference, so `is_test` adds nothing.

    Before opset 7, parameters may be one for each channel even without `spatial`.
    """
    if not spatial and scale.rank == 1 and x.rank > 1:
        spatial = current().guards.equal(scale.size, x.shape[1])
    return batch_normalization_7(x, scale, bias, mean, variance, spatial=spatial, node=node, **attributes)


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return ops.cast(_rescale_channels(_normalize_from(_working_copy(x), 2, epsilon), scale, bias), x.dtype)


def _normalized_groups(x: Value, groups: int, epsilon: float, stash_type: int = 1) -> Value:
    """As `[batch, group, channel of the group, *space]`."""
    if groups < 1:
        raise ModelError(f"there must be at least one group, not {groups}")
    require_rank_at_least(x, 2, "the input")
    require_equal(x.shape[1] % groups, 0, f"channels left over from {groups} groups")
    shape: list[Dim] = [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]]
    return _normalize_from(ops.reshape(_working_copy(x, stash_type), shape), 2, epsilon)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = ops.relabel(_normalized_groups(x, num_groups, epsilon, stash_type), x.shape)
    return ops.cast(_rescale_channels(y, scale, bias), x.dtype)


@operator("GroupNormalization")
def group_normalization_18(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Scale and bias have a value for each group."""
    y = _rescale_channels(_normalized_groups(x, num_groups, epsilon), scale, bias)
    return ops.cast(ops.relabel(y, x.shape), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    wide = _working_copy(x)
    # Relative to the largest element, squares neither overflow nor vanish.
    largest = ops.reduce("max", ops.abs(wide), [axis], keepdims=True)
    wide = wide / ops.where((largest > 0) & (largest < float("inf")), largest, 1)
    total = ops.reduce("add", ops.abs(wide) if p == 1 else wide * wide, [axis], keepdims=True)
    norm = total if p == 1 else ops.sqrt(total)
    return ops.cast(wide / ops.where(ops.equal(norm, 0), 1, norm), x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide = _working_copy(x)
    mean, variance = _moments(wide, axes or range(x.rank))
    return ops.cast((wide - mean) / (ops.sqrt(variance) + epsilon), x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization_1(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """The experimental form, which old Caffe exports use."""
    axes = [axis for axis in range(x.rank) if axis != 1 or across_channels]
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return x - ops.mean(x, axes, keepdims=True)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ModelError(f"size must be positive, not {size}")
    wide = ops.move_axis(_working_copy(x), 1, -1)
    # No window reaches further than the channels go, whatever its size.
    channels = current().guards.fix(x.shape[1])
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    untouched = [0] * (x.rank - 1)
    squares = ops.pad(wide * wide, [*untouched, before], [*untouched, after])
    first, *others = (ops.narrow(squares, -1, start, x.shape[1]) for start in range(before + 1 + after))
    energy = bias + sum(others, first) * (alpha / size)
    # Nearly every network has this exponent, and two roots cost far less than a power.
    damping = ops.sqrt(energy) * ops.sqrt(ops.sqrt(energy)) if beta == 0.75 else ops.pow(energy, beta)
    return ops.move_axis(ops.cast(wide / damping, x.dtype), -1, 1)


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: list[float] | None = None) -> Value:
    y = _working_copy(x) * scale
    return ops.cast(y + _on_axis_1(ops.constant(bias), y, "the bias") if bias else y, x.dtype)
