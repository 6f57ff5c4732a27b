"""Turns a run's values, which may be sequences and maps, into plain NumPy arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor in the values. Members of a sequence or map `y` are named `y.0`, `y.key` and so on."""
    for key, value in values.items():
        if isinstance(value, list):
            yield from flatten(dict(enumerate(value)), f"{prefix}{key}.")
        elif isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            array = np.asarray(value)
            yield f"{prefix}{key}", array.astype(str) if array.dtype == object else array


def as_standard_type(array: np.ndarray) -> np.ndarray:
    """NumPy and its files have no bfloat16, float8 or 4-bit types, all of which float32 holds exactly."""
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
