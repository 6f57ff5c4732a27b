"""Tensors for inputs that have no file."""

import math
import sys
from collections.abc import Callable

import numpy as np

from opkiln.cli.display import format_shape
from opkiln.cli.inputs.specs import InputSpec
from opkiln.errors import InputError, ResourceError

# A zero in one of these would switch part of the model off, or leave it nothing to do.
ALL_ONES_HINTS = ("mask", "length")


def random_tensor(spec: InputSpec, generator: np.random.Generator) -> np.ndarray:
    """Floats are normal and bytes are uniform. Wider integers are 0 or 1, since most are indices."""
    dtype, shape = _tensor_type(spec)
    if dtype.kind in "OSU":
        return generator.choice(["a", "b", "c"], shape).astype(dtype)
    if any(hint in spec.name.lower() for hint in ALL_ONES_HINTS):
        return np.ones(shape, dtype)
    if dtype in (np.uint8, np.int8):
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind in "biu":
        return generator.integers(0, 2, shape, dtype)
    return generator.standard_normal(shape, np.float32).astype(dtype)


def constant_tensor(spec: InputSpec, text: str) -> np.ndarray:
    dtype, shape = _tensor_type(spec)
    parse: Callable[[str], object]
    if dtype.kind in "OSU":
        parse = str
    elif dtype.kind in "biu":
        parse = int
    else:
        parse = float
    try:
        return np.full(shape, np.array(parse(text), dtype))
    except (ValueError, OverflowError):
        raise InputError(f"--fill cannot put {text!r} into input {spec}") from None


def _tensor_type(spec: InputSpec) -> tuple[np.dtype, list[int]]:
    """The input's element type and shape, with 1 for every dimension that is still open."""
    if spec.dtype is None:
        raise InputError(f"cannot make up input {spec}, which is no tensor; give a .pb file for it")
    if spec.shape is None:
        raise InputError(f"cannot make up input {spec}; give its shape with --shape")
    shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape]
    if math.prod(max(size, 1) for size in shape) * np.dtype(np.complex128).itemsize > sys.maxsize:
        raise ResourceError(f"shape {format_shape(shape)} of input {spec.name!r} is too large to allocate")
    return spec.dtype, shape
