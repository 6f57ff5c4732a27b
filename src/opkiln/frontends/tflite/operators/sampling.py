"""Random numbers. Seeds make them repeatable, but they are NumPy's streams and not LiteRT's."""

from opkiln import ops
from opkiln.frontends.tflite.operators.shapes import shape_in
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Shape, TensorType, Value, dtypes
from opkiln.host import random
from opkiln.ops.checks import require_equal, require_extents


def _draw(distribution: random.Distribution, shape: Shape, context: OperationContext) -> Value:
    require_extents(shape)
    seeds = [context.operation.options.get(name, 0) % (1 << 64) for name in ("seed", "seed2")]
    return ops.host(
        random.draw_float32,
        ops.from_dims(shape),
        types=[TensorType(dtypes.float32, shape)],
        label="random" if distribution == "uniform" else "standard_normal",
        stream=random.Float32Stream(seeds if any(seeds) else None),
        distribution=distribution,
    )[0]


@operator("RANDOM_UNIFORM")
def random_uniform(shape: Value, *, context: OperationContext) -> Value:
    return _draw("uniform", shape_in(shape), context)


@operator("RANDOM_STANDARD_NORMAL")
def random_standard_normal(shape: Value, *, context: OperationContext) -> Value:
    return _draw("normal", shape_in(shape), context)


@operator("MULTINOMIAL")
def multinomial(logits: Value, count: Value, *, context: OperationContext) -> Value:
    """The largest logit after Gumbel noise is added is a draw from their softmax."""
    require_equal(logits.rank, 2, "the rank of the logits")
    batch, classes = logits.shape
    noise = -ops.log(-ops.log(_draw("uniform", (batch, ops.dim_of(count), classes), context)))
    return ops.cast(ops.arg_reduce("max", ops.unsqueeze(logits, 1) + noise, -1), context.result.dtype)
