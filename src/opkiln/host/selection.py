"""Finding elements by their values. How many there are depends on the data."""

import math

import numpy as np

from opkiln.host.registry import host_operator


@host_operator
def nonzero(x: np.ndarray) -> list[np.ndarray]:
    """The places of the elements that are not zero, in the flattened tensor."""
    return [np.flatnonzero(x)]


@host_operator
def where(x: np.ndarray) -> list[np.ndarray]:
    """A row of coordinates for each element that is not zero."""
    return [np.argwhere(x).astype(np.int64)]


@host_operator
def group_equal(items: np.ndarray, *, by_value: bool) -> list[np.ndarray]:
    """Groups equal slices `items[i]`: where each group first occurs, each item's group, and group sizes.

    The groups are sorted by value, or else in order of appearance.
    """
    axis = None
    if items.ndim > 1:
        # NumPy compares rows of numbers only, so each element is replaced by its rank.
        _, ranks = np.unique(items.ravel(), return_inverse=True)
        items = ranks.reshape(len(items), math.prod(items.shape[1:]))
        axis = 0
    _, firsts, inverse, counts = np.unique(
        items, return_index=True, return_inverse=True, return_counts=True, axis=axis
    )
    order = np.arange(len(firsts)) if by_value else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]


@host_operator
def unique(x: np.ndarray, *, index_type: np.dtype) -> list[np.ndarray]:
    """A vector's distinct values in order of appearance, and each element's place among them. NaNs differ."""
    values, firsts, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(firsts)
    return [values[order], np.argsort(order)[inverse].astype(index_type)]
