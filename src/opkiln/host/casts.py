"""The conversions between element types that no kernel makes: those of text and complex numbers, mostly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.host.registry import host_operator


@host_operator
def cast(x: np.ndarray, *, dtype: np.dtype) -> list[np.ndarray]:
    """A cast from a complex type to a real one keeps the real part."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    return [x.astype(dtype)]


@host_operator
def bitcast(x: np.ndarray, *, dtype: np.dtype) -> list[np.ndarray]:
    return [x.view(dtype)]


@host_operator
def floats_to_text(x: np.ndarray) -> list[np.ndarray]:
    return [_map(_spell_float, x, object)]


@host_operator
def integers_to_text(x: np.ndarray) -> list[np.ndarray]:
    return [_map(lambda number: str(int(number)), x, object)]


@host_operator
def text_to_floats(x: np.ndarray) -> list[np.ndarray]:
    return [_map(float, x, np.float64)]


@host_operator
def text_to_integers(x: np.ndarray) -> list[np.ndarray]:
    return [_map(_parse_integer, x, np.uint64)]


def _map(function: Callable[[Any], Any], x: np.ndarray, dtype: type) -> np.ndarray:
    return np.fromiter(map(function, x.flat), dtype, x.size).reshape(x.shape)


def _spell_float(number: np.floating) -> str:
    """The fewest digits that read back as the same number."""
    text = np.format_float_positional(number, trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parse_integer(text: str) -> int:
    """Modulo 2**64, from where a cast wraps it to any integer type. A fraction is cut off."""
    is_whole = text.strip().lstrip("+-").isdigit()
    return int(text if is_whole else float(text)) % (1 << 64)
