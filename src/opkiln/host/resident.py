"""Tensors that a back end keeps in its own memory. A program takes them wherever it takes an array."""

import math
from typing import Any

import numpy as np


class Resident:
    shape: tuple[int, ...]
    dtype: np.dtype

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor on a device cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)


TENSORS = np.ndarray, Resident


def on_host(thing: Any) -> Any:
    return thing.numpy() if isinstance(thing, Resident) else thing
