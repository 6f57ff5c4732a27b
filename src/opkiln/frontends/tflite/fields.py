"""A flatbuffer table's fields by position, for those that the `tflite` package cannot read.

The package's classes were generated from an older schema than LiteRT's. A schema only ever appends
fields to a table, so a field that is set beyond the last known position is one that we would miss.
"""

from functools import cache

import flatbuffers
from flatbuffers.number_types import Int32Flags, SOffsetTFlags, VOffsetTFlags
from flatbuffers.table import Table

import tflite
from opkiln.errors import UnsupportedError

_HEADER_BYTES = 4
_ENTRY_BYTES = 2
"""A table's vtable has a header, then an entry for each field: where it lies, or 0 if it is not set."""


def integer(table: Table, position: int) -> int:
    """An int32 field, or 0 if it is not set."""
    return table.GetSlot(_entry(position), 0, Int32Flags)


def integers(table: Table, position: int) -> tuple[int, ...]:
    """A field that is a vector of int32."""
    offset = table.Offset(_entry(position))
    return tuple(table.GetVectorAsNumpy(Int32Flags, offset).tolist()) if offset else ()


def length(table: Table, position: int) -> int:
    """The number of elements in a field that is a vector."""
    offset = table.Offset(_entry(position))
    return table.VectorLen(offset) if offset else 0


def first_set(table: Table, start: int) -> int | None:
    """The first position from `start` on whose field is set."""
    vtable = table.Pos - table.Get(SOffsetTFlags, table.Pos)
    count = (table.Get(VOffsetTFlags, vtable) - _HEADER_BYTES) // _ENTRY_BYTES
    for position in range(start, count):
        if table.Offset(_entry(position)):
            return position
    return None


def refuse_from(table: Table, start: int, table_name: str) -> None:
    if (position := first_set(table, start)) is not None:
        raise UnsupportedError(f"unknown field {position} of {table_name} is not supported")


@cache
def known_count(table_name: str) -> int:
    """How many fields the `tflite` package knows in this table, deprecated ones included."""
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{table_name}Start")(builder)
    return len(builder.current_vtable)


def _entry(position: int) -> int:
    return _HEADER_BYTES + _ENTRY_BYTES * position
