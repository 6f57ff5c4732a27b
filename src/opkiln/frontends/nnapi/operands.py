"""The types of operands."""

from opkiln.graph import DType, dtypes

# Families of types, to be joined with `+`.
FLOAT = ("TENSOR_FLOAT32", "TENSOR_FLOAT16")
INT = ("TENSOR_INT32",)
BOOL = ("TENSOR_BOOL8",)
QUANT8 = ("TENSOR_QUANT8_ASYMM", "TENSOR_QUANT8_ASYMM_SIGNED")
QUANT8_SYMM = ("TENSOR_QUANT8_SYMM",)
QUANT16_ASYMM = ("TENSOR_QUANT16_ASYMM",)
QUANT16_SYMM = ("TENSOR_QUANT16_SYMM",)
PER_CHANNEL = ("TENSOR_QUANT8_SYMM_PER_CHANNEL",)
REALS = FLOAT + QUANT8
NUMBERS = REALS + INT
SCALED = QUANT8 + QUANT8_SYMM + QUANT16_ASYMM + QUANT16_SYMM
TENSORS = FLOAT + INT + BOOL + SCALED + PER_CHANNEL

DTYPES: dict[str, DType] = {
    "FLOAT32": dtypes.float32,
    "FLOAT16": dtypes.float16,
    "INT32": dtypes.int32,
    "UINT32": dtypes.uint32,
    "BOOL": dtypes.bool_,
    "TENSOR_FLOAT32": dtypes.float32,
    "TENSOR_FLOAT16": dtypes.float16,
    "TENSOR_INT32": dtypes.int32,
    "TENSOR_BOOL8": dtypes.bool_,
    "TENSOR_QUANT8_ASYMM": dtypes.uint8,
    "TENSOR_QUANT8_ASYMM_SIGNED": dtypes.int8,
    "TENSOR_QUANT8_SYMM": dtypes.int8,
    "TENSOR_QUANT8_SYMM_PER_CHANNEL": dtypes.int8,
    "TENSOR_QUANT16_ASYMM": dtypes.uint16,
    "TENSOR_QUANT16_SYMM": dtypes.int16,
    "SUBGRAPH": dtypes.opaque,
}
