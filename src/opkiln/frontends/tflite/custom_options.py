"""The options of custom operators."""

import math

from flatbuffers import flexbuffers

from opkiln.errors import ModelError


class FlexOptions:
    """A custom operator's options: the numbers in a FlexBuffers map. Vectors are left out."""

    def __init__(self, raw: bytes) -> None:
        try:
            entries = flexbuffers.GetRoot(raw).AsMap
            values = {key.AsKey: entries[key.AsKey] for key in entries.Keys}
            self._numbers = {name: value.AsFloat for name, value in values.items() if not value.IsVector}
        except Exception as error:  # damage can make the parser raise nearly anything
            raise ModelError(f"the options are not a FlexBuffers map of numbers: {error}") from error

    def number(self, name: str, default: float | None = None) -> float:
        number = self._numbers.get(name, default)
        if number is None or math.isnan(number):
            raise ModelError(f"option {name!r} is missing")
        return number

    def count(self, name: str, default: int | None = None) -> int:
        number = self.number(name, default)
        if not 1 <= number < 1 << 31:
            raise ModelError(f"option {name!r} must be a positive int32, not {number:g}")
        return int(number)
