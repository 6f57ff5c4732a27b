"""Random numbers. The host draws plain noise, and kernels shape it.

Each node has a stream of its own, which goes on from call to call. With a seed it is that of NumPy's
`RandomState`, which NumPy promises never to change, and every new session starts it afresh.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.frontends.onnx.tensors import element_type
from opkiln.graph import Dim, DType, TensorType, Value, dtypes
from opkiln.host import random
from opkiln.ops.checks import require_extents, require_float


def _noise(
    distribution: random.Distribution, shape: Sequence[Dim], seed: float | None, node: NodeContext
) -> Value:
    require_extents(tuple(shape))
    if seed is not None and not np.isfinite(seed):
        raise ModelError(f"the seed must be finite, not {seed}")
    syntax = node.syntax
    if syntax.stream is None:
        syntax.stream = random.Stream(syntax.label, None if seed is None else int(seed) % (1 << 32))
    return ops.host(
        random.draw,
        ops.from_dims(shape),
        types=[TensorType(dtypes.float64, tuple(shape))],
        label="random",
        stream=syntax.stream,
        distribution=distribution,
    )[0]


def _type_or_that_of(code: int | None, like: Value) -> DType:
    return like.dtype if code is None else element_type(code)


def _without_input(name: str, like: Callable[..., Value]) -> None:
    """RandomNormal is RandomNormalLike of a float32 tensor of the given shape, and so is RandomUniform."""

    @operator(name, rest=[like])
    def lower(*, shape: list[int], node: NodeContext, **attributes: float) -> Value:
        return like(ops.full(shape, 0, dtypes.float32), node=node, **attributes)


@operator("RandomNormalLike")
def random_normal_like(
    like: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node: NodeContext,
) -> Value:
    noise = _noise("normal", like.shape, seed, node)
    return ops.cast(mean + scale * noise, _type_or_that_of(dtype, like))


@operator("RandomUniformLike")
def random_uniform_like(
    like: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    node: NodeContext,
) -> Value:
    noise = _noise("uniform", like.shape, seed, node)
    result = ops.rounding_cast(low + (high - low) * noise, _type_or_that_of(dtype, like))
    require_float(result, "a uniform distribution")
    # The range excludes `high`, but rounding can produce it.
    reaches_end = ops.equal(result, ops.constant(high, result.dtype))
    return ops.where(reaches_end, low, result)


_without_input("RandomNormal", random_normal_like)
_without_input("RandomUniform", random_uniform_like)


@operator("Bernoulli")
def bernoulli(
    probability: Value, *, dtype: int | None = None, seed: float | None = None, node: NodeContext
) -> Value:
    noise = _noise("uniform", probability.shape, seed, node)
    return ops.cast(noise < ops.cast(probability, dtypes.float64), _type_or_that_of(dtype, probability))


@operator("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, node: NodeContext
) -> Value:
    if logits.rank != 2:
        raise ModelError(f"expected logits of rank 2, not {logits.rank}")
    bounds = ops.accumulate("add", ops.softmax(ops.cast(logits, dtypes.float64)), -1)
    noise = _noise("uniform", (logits.shape[0], sample_size), seed, node)
    # The last bound is 1 only up to rounding, so the draws are scaled to it.
    draws = noise * ops.take(bounds, ops.from_dims([-1]), 1)
    passed = ops.unsqueeze(bounds, 1) <= ops.unsqueeze(draws, 2)
    return ops.reduce("add", ops.cast(passed, element_type(dtype)), [2])


@operator("Dropout")
def dropout_1(
    x: Value, *, ratio: float = 0.5, is_test: int = 0, training: int = 0, node: NodeContext
) -> list[Value]:
    """Before opset 12 a model cannot ask for training, so `training` is ours, for `Trainer` to set."""
    if training:
        return dropout(x, ops.constant(ratio), ops.constant(True), node=node)
    return [x, ops.full(x.shape, 1, x.dtype if node.opset < 10 else dtypes.bool_)]


@operator("Dropout", since=12)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    node: NodeContext,
) -> list[Value]:
    if training_mode is None or not ops.int_of(training_mode):
        return dropout_1(x, node=node)
    share = ops.constant(0.5) if ratio is None else ops.reshape(ops.cast(ratio, dtypes.float64), ())
    share = ops.require(share, (share >= 0) & (share < 1), "the ratio must be at least 0 and less than 1")
    kept = _noise("uniform", x.shape, seed, node) >= share
    wide = ops.widen(x)
    return [ops.cast(ops.where(kept, wide * ops.cast(1 / (1 - share), wide.dtype), 0), x.dtype), kept]
