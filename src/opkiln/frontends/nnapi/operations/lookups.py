"""Operations that find, hash, draw or unpack values."""

from opkiln import ops
from opkiln.frontends.mobile import lookups
from opkiln.frontends.mobile.sparse import CompressedLevel, DenseLevel, Sparsity, block_sizes
from opkiln.frontends.nnapi.operands import BOOL, FLOAT, INT, QUANT8, SCALED
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.graph import TensorType, Value, dtypes
from opkiln.host import random
from opkiln.host.lookups import Projection
from opkiln.ops.checks import require_shape

DENSE, SPARSE_CSR = 0, 1
MOST_LEVELS = 16


def _check_table(operands: DeclaredOperands) -> None:
    table = operands.operand("values")
    if table.type in QUANT8:
        operands.require_quantization("output", table.scale, table.zero_point)
    if table.shape is not None and len(table.shape) < 2 and "hits" not in operands:
        raise operands.error("values", f"has rank {len(table.shape)}; expected at least 2")


@operation(
    "EMBEDDING_LOOKUP", "lookups:ints[1] values:T -> output:T", check=_check_table, T=FLOAT + INT + QUANT8
)
def embedding_lookup(call: NnapiCall) -> Value:
    return lookups.rows_at(call["values"].stored, call["lookups"].stored)


@operation(
    "HASHTABLE_LOOKUP",
    "lookups:ints[1] keys:ints[1] values:T -> output:T hits:bytes[1]",
    check=_check_table,
    T=FLOAT + INT + QUANT8,
    bytes=("TENSOR_QUANT8_ASYMM",),
)
def hashtable_lookup(call: NnapiCall) -> list[Value]:
    return lookups.hashtable_lookup(*(call[key].stored for key in ("lookups", "keys", "values")))


@operation(
    "LSH_PROJECTION",
    "seeds:T[2] input:hashable weights:T[1]? type:int -> output:ints[1]",
    T=FLOAT,
    hashable=FLOAT + INT + QUANT8,
)
def lsh_projection(call: NnapiCall) -> Value:
    kinds: dict[int, Projection] = {1: "signatures", 2: "bits", 3: "buckets"}
    weights = call["weights"].real if "weights" in call else None
    return lookups.lsh_projection(
        call["seeds"].real, call["input"].stored, weights, call.choice("type", kinds)
    )


@operation("RANDOM_MULTINOMIAL", "logits:T[2] samples:int seeds:ints[1] -> output:ints[2]", T=FLOAT)
def random_multinomial(call: NnapiCall) -> list[Value]:
    logits, count, seeds = call["logits"].real, call.integer("samples", at_least=1), call["seeds"].stored
    require_shape(seeds, (2,), str(call.named("seeds")[0]))
    result = TensorType(dtypes.int32, (logits.shape[0], count))
    shares = ops.softmax(ops.cast(logits, dtypes.float64))
    return ops.host(random.multinomial, shares, seeds, types=[result], count=count)


@operation(
    "DENSIFY",
    "values:T[1] traversal_order:ints[1] block_map:ints[1]? formats:ints[1] sizes:ints[1] "
    + " | ".join(f"segments{depth}:ints[1]? indices{depth}:ints[1]?" for depth in range(MOST_LEVELS))
    + " -> output:same",
    T=FLOAT + INT + BOOL + SCALED,
)
def densify(call: NnapiCall) -> Value:
    order = call.integers("traversal_order")
    block_map = call.integers("block_map") if "block_map" in call else []
    formats, sizes = call.integers("formats", len(order)), call.integers("sizes", len(order), at_least=1)
    if call.inputs[-1].parameter.name != f"indices{len(order) - 1}":
        raise call.error("traversal_order", f"calls for {len(order)} pairs of segments and indices")
    levels = [_level(call, depth, formats[depth], size) for depth, size in enumerate(sizes)]
    rank = len(order) - len(block_map)
    blocks = dict(zip(block_map, block_sizes(rank, order, block_map, levels), strict=True))
    shape = [sizes[order.index(axis)] * blocks.get(axis, 1) for axis in range(rank)]
    values = call["values"]
    return Sparsity(shape, order, block_map, levels).densify(values.stored, values.encoding.zero_point)


def _level(call: NnapiCall, depth: int, code: int, size: int) -> DenseLevel | CompressedLevel:
    if code not in (DENSE, SPARSE_CSR):
        raise call.error("formats", f"holds {code}; expected {DENSE} (DENSE) or {SPARSE_CSR} (SPARSE_CSR)")
    if code == DENSE:
        return DenseLevel(size)
    segments, indices = (ops.value_of(call[f"{part}{depth}"].stored) for part in ("segments", "indices"))
    return CompressedLevel(segments, indices, size)
