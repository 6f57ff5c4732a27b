"""Made-up operands, for timing and verifying."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln.graph import dtypes

_PERIOD = 1_048_573
"""A prime, so that the pattern lines up with no axis."""


def random_operand(shape: Sequence[int], dtype: Any, seed: int = 0) -> np.ndarray:
    """Floats of unit variance, or all of int8's range. A large array repeats itself, to fill quickly."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    count = min(math.prod(shape), _PERIOD)
    is_float = dtypes.is_float(dtype)
    drawn = rng.standard_normal(count, np.float32) if is_float else rng.integers(-128, 128, count)
    pattern = drawn.astype(dtype).view(np.uint8)
    array = np.empty(shape, dtype)
    memory = array.reshape(-1).view(np.uint8)
    for start in range(0, len(memory), len(pattern) or 1):
        memory[start : start + len(pattern)] = pattern[: len(memory) - start]
    return array
