"""Products of blocks on the tensor cores, in the narrowest type that holds both operands exactly."""

from opkiln.backends.common.arithmetic import convert
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.source import Block
from opkiln.backends.gpu.tiles import TRITON_FLOATS
from opkiln.graph import DType, dtypes
from opkiln.graph.dtypes import bfloat16, float16, float32

MIN_DOT_SIDE = 16


def factor_types(chip: Chip, left: DType, right: DType) -> tuple[DType, DType] | None:
    """The types in which `tl.dot` should take these operands, or None if it cannot multiply them."""
    wide = {left, right} - set(dtypes.FLOAT8)
    if {left, right} <= set(chip.dot_types) and (left == right or not wide):
        return left, right
    if not wide <= {float16, bfloat16, float32}:
        return None
    if not wide:
        common = float16  # it holds every float8 value, as the other wide types do
    elif len(wide) == 1:
        (common,) = wide
    else:
        common = float32
    return (common, common) if common in chip.dot_types else (float32, float32)


def min_dot_depth(dtype: DType) -> int:
    return MIN_DOT_SIDE * (2 if dtype.itemsize == 1 else 1)


def _as_triton_float(x: Block) -> str:
    return f"{x}.to({TRITON_FLOATS[x.dtype]}, bitcast=True)" if x.dtype in TRITON_FLOATS else x.name


def dot(left: Block, right: Block, total: Block) -> Block:
    """`total + left @ right`."""
    writer = total.writer
    types = factor_types(writer.chip, left.dtype, right.dtype)
    assert types is not None
    factors = [convert.convert(x, dtype, writer.chip) for x, dtype in zip((left, right), types, strict=True)]
    a, b = map(_as_triton_float, factors)
    if types[0] == float32:
        option = 'input_precision="ieee"'  # the default, TF32, keeps 10 bits of each factor
    elif types[0] in dtypes.FLOAT8:
        option = f"max_num_imprecise_acc={left.shape[1]}"  # Hopper would keep the whole sum in fewer bits
    else:
        option = f"out_dtype=tl.{total.dtype.name}"
    return writer.let(f"tl.dot({a}, {b}, {total}, {option})", total.dtype, total)
