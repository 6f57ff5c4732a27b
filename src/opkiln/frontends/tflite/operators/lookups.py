"""Finding rows by index or by key, and locality-sensitive hashing."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile import lookups
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Value, dtypes

PROJECTIONS: dict[int, lookups.Projection] = {1: "buckets", 2: "bits"}


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, table: Tensor, *, context: OperationContext) -> Value:
    """From a quantized table to a float result, only the rows that are asked for are dequantized."""
    if indices.rank != 1 or table.rank < 2:
        raise ModelError(
            f"expected a vector and a table of rank 2 or more, not {indices.rank} and {table.rank}"
        )
    rows = lookups.rows_at(table.stored, indices)
    if not dtypes.is_float(context.result.dtype):
        return rows
    if table.encoding.is_quantized:
        if rows.dtype == dtypes.uint8:  # old converters gave symmetric weights this type
            rows = ops.bitcast(rows, dtypes.int8)
        scales = table.encoding.scale_value(table.rank)
        rows = ops.dequantize(
            rows, ops.take(scales, indices) if scales.rank and table.encoding.axis == 0 else scales
        )
    return ops.cast(rows, context.result.dtype)


@operator("HASHTABLE_LOOKUP")
def hashtable_lookup(wanted: Value, keys: Value, values: Value) -> list[Value]:
    return lookups.hashtable_lookup(wanted, keys, values)


@operator("LSH_PROJECTION")
def lsh_projection(seeds: Value, x: Value, weights: Value | None, *, type: int = 0) -> Value:
    if type not in PROJECTIONS:
        raise ModelError(f"there is no projection type {type}")
    return lookups.lsh_projection(seeds, x, weights, PROJECTIONS[type])
