"""Normalisation, mostly of a sum: of a residual connection, or of embeddings."""

from typing import Any

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft
from opkiln.frontends.onnx.operators.normalization import (
    group_normalization,
    layer_normalization,
    rms_normalization,
)
from opkiln.frontends.onnx.operators.ranks import require_rank
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import Value, dtypes
from opkiln.ops.checks import normalize_axis


def _inverse_rms(x: Value, axis: int, epsilon: float) -> Value:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    return 1 / ops.sqrt(ops.mean(x * x, axes, keepdims=True) + epsilon)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, ops.cast(_inverse_rms(ops.widen(x), axis, epsilon), element_type(stash_type))]


def _residual_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    # The bias goes first, next to the product that usually makes `x`.
    return (ops.widen(x) if bias is None else ops.widen(x) + ops.widen(bias)) + ops.widen(skip)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _residual_sum(x, skip, bias)
    y, mean, inverse_deviation = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return [ops.cast(y, x.dtype), mean, inverse_deviation, ops.cast(total, x.dtype)]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual_sum(x, skip, bias)
    y, inverse_rms = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    mean = ops.full(inverse_rms.shape, 0, inverse_rms.dtype)
    return [ops.cast(y, x.dtype), mean, inverse_rms, ops.cast(total, x.dtype)]


@microsoft("GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """Activation 1 is SiLU."""
    axis = -1 if channels_last else 1
    y = group_normalization(
        ops.move_axis(ops.widen(x), axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon
    )
    y = ops.move_axis(y, 1, axis)
    return ops.cast(y * ops.sigmoid(y) if activation else y, x.dtype)


@microsoft("SkipGroupNorm", rest=[group_norm])
def skip_group_norm(
    x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> list[Value]:
    if not attributes.get("channels_last", 1):
        raise UnsupportedError("only channels_last=1 is supported")
    total = _residual_sum(x, ops.unsqueeze(skip, 1, 2) if skip.rank == 2 else skip, bias)
    return [ops.cast(group_norm(total, gamma, beta, **attributes), x.dtype), ops.cast(total, x.dtype)]


def _token_counts(ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return ops.full(ids.shape[:1], 0, dtypes.int32)
    return ops.reduce("add", ops.cast(ops.equal(mask, 1), dtypes.int32), [1])


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Value]:
    if words is None or positions is None or gamma is None:
        raise ModelError("the word embedding, the position embedding and gamma must all be given")
    require_rank(ids, 2, "input_ids")
    places = ops.iota(ids.shape[1]) if position_ids is None else position_ids
    total = ops.widen(ops.take(words, ids)) + ops.widen(ops.take(positions, places))
    if segment_ids is not None:
        if segments is None:
            raise ModelError("segment_ids need a segment embedding")
        total += ops.widen(ops.take(segments, segment_ids))
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return [ops.cast(y, words.dtype), _token_counts(ids, mask), ops.cast(total, words.dtype)]


@microsoft("QEmbedLayerNormalization")
def q_embed_layer_normalization(
    ids: Value, segment_ids: Value | None = None, *stored: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """`stored` has words, positions, segments, gamma and beta; the mask; five scales; five zero points."""
    if len(stored) != 16:
        raise ModelError(f"expected 18 inputs, not {2 + len(stored)}")
    require_rank(ids, 2, "input_ids")

    def table(index: int) -> tuple[Value, Value, Value]:
        codes, scale, zero_point = stored[index], stored[6 + index], stored[11 + index]
        if codes is None or scale is None or zero_point is None:
            raise ModelError(f"input {2 + index}, its scale or its zero point is missing")
        return codes, scale, zero_point

    def rows(index: int, indices: Value) -> Value:
        codes, scale, zero_point = table(index)
        return ops.dequantize(ops.take(codes, indices), scale, zero_point)

    words, positions, segments, gamma, beta = range(5)
    total = rows(words, ids) + rows(positions, ops.iota(ids.shape[1]))
    if segment_ids is not None:
        total += rows(segments, segment_ids)
    y = layer_normalization(
        total, ops.dequantize(*table(gamma)), ops.dequantize(*table(beta)), epsilon=epsilon
    )[0]
    return [y, _token_counts(ids, stored[5])]
