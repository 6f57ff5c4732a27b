"""Finding rows by index or by key, and locality-sensitive hashing."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.graph import TensorType, Value, current, dims, dtypes
from opkiln.host import lookups
from opkiln.host.lookups import Projection
from opkiln.ops.checks import require_equal, require_shape
from opkiln.ops.indexing import OUT_OF_RANGE

MOST_BITS = 32


def rows_at(table: Value, indices: Value) -> Value:
    """Unlike in `ops.take`, no index counts from the end."""
    return ops.take(table, ops.require(indices, indices >= 0, OUT_OF_RANGE))


def hashtable_lookup(wanted: Value, keys: Value, values: Value) -> list[Value]:
    """The row of `values` for each wanted key, or one of zero bytes; and whether it was found, as uint8."""
    require_equal(wanted.rank, 1, "the rank of the lookups")
    require_equal(keys.rank, 1, "the rank of the keys")
    require_shape(values, keys.shape + values.shape[1:], "the table of values")
    types = [
        TensorType(values.dtype, wanted.shape + values.shape[1:]),
        TensorType(dtypes.uint8, wanted.shape),
    ]
    return ops.host(lookups.hashtable_lookup, wanted, keys, values, types=types)


def lsh_projection(seeds: Value, x: Value, weights: Value | None, projection: Projection) -> Value:
    """A seed's bit is the sign of the weighted sum of the hashes that it gives the slices `x[i]`."""
    require_equal(seeds.rank, 2, "the rank of the hash seeds")
    if not current().guards.at_most(seeds.shape[1], MOST_BITS):
        raise ModelError(f"a hash may have at most {MOST_BITS} seeds, not {dims.example(seeds.shape[1])}")
    if x.rank == 0 or x.dtype == dtypes.string:
        raise ModelError("the input must hold numbers and have at least one axis")
    if weights is None:
        weights = ops.full(x.shape[:1], 1, dtypes.float32)
    require_shape(weights, x.shape[:1], "the tensor of weights")
    result = TensorType(dtypes.int32, (seeds.size if projection == "bits" else seeds.shape[0],))
    return ops.host(lookups.lsh_projection, seeds, x, weights, types=[result], projection=projection)[0]
