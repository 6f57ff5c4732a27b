"""The sparse tensor format of TFLite and NNAPI: a tree with one level for each axis, and values as leaves.

Axes may be cut into blocks first; the place within a block is then a further axis. A 4 x 4 matrix of
2 x 2 blocks, of which the upper left and the lower right are stored:

    levels = [DenseLevel(2), CompressedLevel([0, 1, 2], [0, 1]), DenseLevel(2), DenseLevel(2)]
    Sparsity((4, 4), [0, 1, 2, 3], [0, 1], levels)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.graph import Value
from opkiln.ops.checks import require_equal


@dataclass(frozen=True)
class DenseLevel:
    """Every branch has `size` children."""

    size: int

    def count(self, branches: int, extent: int) -> int:
        """How many children there are in all, if the level fits so many branches and such an axis."""
        if self.size != extent:
            raise ModelError(f"a dense level of size {self.size} stands for an axis of length {extent}")
        return branches * extent

    def children(self, branches: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
        """For each child, its branch and its index along the axis."""
        return np.repeat(np.arange(branches), extent), np.tile(np.arange(extent), branches)


@dataclass(frozen=True, eq=False)
class CompressedLevel:
    """Branch `i` has the children `indices[segments[i] : segments[i + 1]]`, as in CSR."""

    segments: ArrayLike
    indices: ArrayLike
    size: int = 0
    """The extent of the axis. It is needed only within a block."""

    def count(self, branches: int, extent: int) -> int:
        bounds = np.size(self.segments)
        if bounds != branches + 1:
            raise ModelError(f"a sparse level has {bounds} segment bounds; expected {branches + 1}")
        return np.size(self.indices)

    def children(self, branches: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
        segments, indices = (np.asarray(x, np.int64).ravel() for x in (self.segments, self.indices))
        counts = np.diff(segments)
        if segments[0] != 0 or segments[-1] != len(indices) or (counts < 0).any():
            raise ModelError(f"the segments of a sparse level must rise from 0 to its {len(indices)} indices")
        outside = indices[(indices < 0) | (indices >= extent)]
        if outside.size:
            raise ModelError(f"sparse index {outside[0]} is out of range for an axis of length {extent}")
        parents = np.repeat(np.arange(branches), counts)
        if len(np.unique(parents * extent + indices)) != len(indices):
            raise ModelError("a segment of a sparse level repeats an index")
        return parents, indices


@dataclass(frozen=True, eq=False)
class Sparsity:
    shape: Sequence[int]
    """Of the dense tensor."""
    traversal_order: Sequence[int]
    """The axis of each level. Axis `len(shape) + i` runs within the blocks of axis `block_map[i]`."""
    block_map: Sequence[int]
    levels: Sequence[DenseLevel | CompressedLevel]

    def densify(self, values: Value, fill: int = 0) -> Value:
        """The dense tensor, from the stored values in traversal order."""
        require_equal(values.size, self.count, "the number of values in a sparse tensor")
        blank = ops.full((math.prod(self.shape),), fill, values.dtype)
        return ops.reshape(ops.scatter(blank, ops.constant(self.offsets), ops.flatten(values)), self.shape)

    @cached_property
    def count(self) -> int:
        """How many values are stored. Unlike `offsets`, it allocates nothing, however damaged the file."""
        extents, _ = self._axes()
        count = 1
        for axis, level in zip(self.traversal_order, self.levels, strict=True):
            count = level.count(count, extents[axis])
        return count

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each stored value lies in the flattened dense tensor."""
        extents, strides = self._axes()
        if self.count == 0:
            return np.zeros(0, np.int64)
        offsets = np.zeros(1, np.int64)
        for axis, level in zip(self.traversal_order, self.levels, strict=True):
            parents, indices = level.children(len(offsets), extents[axis])
            offsets = offsets[parents] + indices * strides[axis]
        return offsets

    def _axes(self) -> tuple[list[int], list[int]]:
        """The extent and the stride of every axis, those within blocks last."""
        extents = list(self.shape)
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        sizes = block_sizes(len(extents), self.traversal_order, self.block_map, self.levels)
        for axis, size in zip(self.block_map, sizes, strict=True):
            if extents[axis] % size:
                raise ModelError(f"blocks of {size} do not divide an axis of length {extents[axis]}")
            extents.append(size)
            strides.append(strides[axis])
            extents[axis] //= size
            strides[axis] *= size
        return extents, strides


def block_sizes(
    rank: int,
    traversal_order: Sequence[int],
    block_map: Sequence[int],
    levels: Sequence[DenseLevel | CompressedLevel],
) -> list[int]:
    """One for each entry of `block_map`. Also checks that the lists fit together."""
    count, order = rank + len(block_map), list(traversal_order)
    if sorted(order) != list(range(count)):
        raise ModelError(f"the traversal order {order} is not an order of {count} axes")
    if len(levels) != count:
        raise ModelError(f"a sparse tensor with {count} axes has {len(levels)} levels")
    if len(set(block_map) & set(range(rank))) != len(block_map):
        raise ModelError(f"the block map {list(block_map)} must name different axes below {rank}")
    sizes = [levels[order.index(axis)].size for axis in range(rank, count)]
    if min(sizes, default=1) < 1:
        raise ModelError(f"the sizes of a block must be positive, not {sizes}")
    return sizes
