"""Products of blocks on the tensor cores, in the narrowest type that holds both operands exactly."""

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.source import Block
from opkiln.backends.gpu.tiles import TRITON_FLOATS
from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import bfloat16, float16, float32

LEAST_SIDE = 16


def factor_types(chip: Chip, left: DType, right: DType) -> tuple[DType, DType] | None:
    """None where `tl.dot` cannot do it."""
    wide = {left, right} - set(dtypes.FLOAT8)
    if {left, right} <= set(chip.dot_types) and (left == right or not wide):
        return left, right
    if not wide <= {float16, bfloat16, float32}:
        return None
    common = wide.pop() if len(wide) == 1 else float32 if wide else float16  # each holds every float8
    return (common, common) if common in chip.dot_types else (float32, float32)


def least_depth(dtype: DType) -> int:
    return LEAST_SIDE * (2 if dtype.itemsize == 1 else 1)


def dot(left: Block, right: Block, total: Block) -> Block:
    """`total + left @ right`."""
    s, types = total.source, factor_types(total.source.chip, left.dtype, right.dtype)
    assert types is not None
    factors = [convert.convert(x, dtype, s.chip) for x, dtype in zip((left, right), types, strict=True)]
    a, b = (
        f"{x}.to({TRITON_FLOATS[x.dtype]}, bitcast=True)" if x.dtype in TRITON_FLOATS else x for x in factors
    )
    if types[0] == float32:
        option = 'input_precision="ieee"'  # the default, TF32, keeps 10 bits of each factor
    elif types[0] in dtypes.FLOAT8:
        option = f"max_num_imprecise_acc={left.shape[1]}"  # Hopper would keep the whole sum in fewer bits
    else:
        option = f"out_dtype=tl.{total.dtype.name}"
    return s.let(f"tl.dot({a}, {b}, {total}, {option})", total.dtype, total)
