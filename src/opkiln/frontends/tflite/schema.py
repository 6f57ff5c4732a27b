"""The schema's enumerations and option tables, by way of the `tflite` package's generated classes."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from flatbuffers.table import Table

import tflite
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.tflite import fields
from opkiln.graph import DType, dtypes


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name[0].isupper()}


OPERATOR_NAMES = _names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
TYPE_NAMES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
_OPTION_TABLES = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_STORED_AS = {
    "STRING": dtypes.string,
    "RESOURCE": dtypes.string,
    "VARIANT": dtypes.opaque,
    "INT4": dtypes.int8,
    "UINT4": dtypes.uint8,
    "INT2": dtypes.int8,
}
# The positions of `OperatorCode.builtin_code` and `FullyConnectedOptions.quant_spec`.
_BUILTIN_CODE = 3
_QUANT_SPEC = 5


def type_name(code: int) -> str:
    if code not in TYPE_NAMES:
        raise ModelError(f"there is no tensor type {code}")
    return TYPE_NAMES[code]


def dtype_of(name: str) -> DType:
    return _STORED_AS[name] if name in _STORED_AS else np.dtype(name.lower())


def operator_name(code: tflite.OperatorCode) -> str:
    # A writer may set either field or both. The package's `BuiltinCode()` is no help:
    # for codes below 127 it returns the deprecated field, which is 0 (ADD) if it is not set.
    number = max(fields.integer(code._tab, _BUILTIN_CODE), code.DeprecatedBuiltinCode())
    name = OPERATOR_NAMES.get(number, f"builtin operator {number}")
    return f"CUSTOM:{text(code.CustomCode())}" if name == "CUSTOM" else name


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def vector(found: np.ndarray | int) -> tuple[Any, ...]:
    """What an `...AsNumpy` accessor returns, which is the number 0 for an absent vector."""
    return tuple(found.tolist()) if isinstance(found, np.ndarray) else ()


def as_table(kind: Callable[[], Any], member: Any) -> Any:
    """The member of a union as the generated class `kind`."""
    table = kind()
    table.Init(member.Bytes, member.Pos)
    return table


def read_options(operator: tflite.Operator) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for table_name, member in _option_tables(operator):
        if hasattr(tflite, table_name):
            kind = getattr(tflite, table_name)
            table = as_table(kind, member)
            options |= {name: _plain(read(table)) for name, read in _accessors(kind).items()}
    return {name: value for name, value in options.items() if value is not None}


def unread_option(operator: tflite.Operator) -> str | None:
    """Names an option that is set, but is too new for us to follow."""
    for table_name, member in _option_tables(operator):
        if not hasattr(tflite, table_name):
            return table_name
        start = fields.known_count(table_name)
        if table_name == "FullyConnectedOptions":
            if fields.length(member, _QUANT_SPEC):
                return "quant_spec"
            start = _QUANT_SPEC + 1
        if (position := fields.first_set(member, start)) is not None:
            return f"unknown field {position} of {table_name}"
    return None


def _option_tables(operator: tflite.Operator) -> Iterator[tuple[str, Table]]:
    unions = (
        (operator.BuiltinOptionsType(), operator.BuiltinOptions()),
        (operator.BuiltinOptions2Type(), operator.BuiltinOptions2()),
    )
    for (code, member), names in zip(unions, _OPTION_TABLES, strict=True):
        if code and member:
            yield names.get(code, f"unknown options table {code}"), member


@cache
def _accessors(kind: type) -> dict[str, Callable[[Any], Any]]:
    """The accessor of each field, by the field's name in the schema."""
    accessors = {}
    for name, read in vars(kind).items():
        takes_nothing = hasattr(read, "__code__") and read.__code__.co_argcount == 1
        if takes_nothing and not name.endswith(("Length", "IsNone")):
            is_vector = name.endswith("AsNumpy")
            spelled = re.sub(r"(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower()
            accessors[spelled] = partial(_read_vector, read) if is_vector else read
    return accessors


def _read_vector(read: Callable[[Any], Any], table: Any) -> tuple[Any, ...]:
    return vector(read(table))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return text(value)
    if not isinstance(value, int | float | tuple | None):
        raise UnsupportedError("an operator has options that are tables of their own")
    return value
