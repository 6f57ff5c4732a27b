"""A table with the type, shape, range and first elements of each tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opkiln.cli.display import ABSENT, format_shape, print_table
from opkiln.cli.outputs.tensors import as_standard_type, flatten

PREVIEW_LENGTH = 4
STATISTICS = ("Min", "Mean", "Max")


def print_summary(heading: str, values: Mapping[str, Any]) -> None:
    rows = [
        (name, _type_name(array), format_shape(array.shape), *_statistics(array), _preview(array))
        for name, array in flatten(values)
    ]
    print_table((heading, "Type", "Shape", *STATISTICS, "Values"), rows, numeric=STATISTICS)


def _type_name(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "SU" else array.dtype.name


def _statistics(array: np.ndarray) -> tuple[str, ...]:
    if array.size == 0 or array.dtype.kind in "SUc":
        return (ABSENT,) * len(STATISTICS)
    array = as_standard_type(array)
    with np.errstate(all="ignore"):
        return tuple(map(_format_element, (array.min(), array.mean(dtype=np.float64), array.max())))


def _preview(array: np.ndarray) -> str:
    shown = " ".join(map(_format_element, as_standard_type(array.flat[:PREVIEW_LENGTH])))
    return f"{shown} ..." if array.size > PREVIEW_LENGTH else shown


def _format_element(element: np.generic) -> str:
    value = element.item()
    return f"{value:.4g}" if isinstance(value, float | complex) else repr(value)
