"""Decision trees as tables, walked by primitives: all rows and a block of trees take each step together."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ml.common import as_rows
from opkiln.graph import TensorType, Value, current, dims, dtypes
from opkiln.graph.evaluate import require_memory
from opkiln.ops.checks import misfit
from opkiln.ops.reduction import identity
from opkiln.ops.views import numbers

BLOCK = 16
"""Trees walked at once. It bounds the memory that a row needs, and keeps the tables in cache."""

BRANCH_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
_HOLDS = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1]], bool)
"""For each mode, whether its test holds for a feature below, at and above the threshold, and for NaN."""

_COMBINERS: dict[str, tuple[str, np.ufunc]] = {
    "AVERAGE": ("add", np.add),
    "SUM": ("add", np.add),
    "MIN": ("min", np.minimum),
    "MAX": ("max", np.maximum),
}
AGGREGATES = tuple(_COMBINERS)
"""In the order in which TreeEnsemble numbers them."""


def successors(modes: Any, if_true: np.ndarray, if_false: np.ndarray, nan_is_true: Any) -> np.ndarray:
    """`[branches, 4]`: the next node for a feature below, at and above the threshold, and for NaN."""
    holds = _HOLDS[np.asarray(modes, np.int64)]
    if len(nan_is_true):
        holds[:, 3] |= np.asarray(nan_is_true, bool)
    return np.where(holds, if_true[:, None], if_false[:, None])


def require_within(indices: np.ndarray, count: int, what: str) -> np.ndarray:
    if ((indices < 0) | (indices >= count)).any():
        raise ModelError(f"{what} must lie between 0 and {count - 1}")
    return indices


@dataclass
class Forest:
    """Leaves are numbered first, then branches."""

    roots: np.ndarray
    leaf_count: int
    features: np.ndarray
    thresholds: np.ndarray
    successors: np.ndarray
    """These three have an entry for each branch."""
    vote_leaves: np.ndarray
    vote_targets: np.ndarray
    vote_weights: np.ndarray
    """Reaching `vote_leaves[i]` gives `vote_weights[i]` to `vote_targets[i]`."""

    def scores(self, x: Value, targets: int, aggregate: str = "SUM") -> Value:
        """`[rows, targets]` in float64. A target that gets no vote scores 0."""
        if aggregate not in _COMBINERS:
            raise ModelError(f"unknown aggregate_function {aggregate!r}")
        if targets < 1:
            raise ModelError(f"there must be at least one target, not {targets}")
        function, ufunc = _COMBINERS[aggregate]
        nothing = identity(function, dtypes.float64)
        table = TensorType(self.vote_weights.dtype, (self.leaf_count + 1, targets))
        require_memory(table, dims.example)
        votes = np.full(numbers(table.shape), nothing, table.dtype)
        ufunc.at(
            votes,
            (self.vote_leaves, require_within(self.vote_targets, targets, "targets")),
            self.vote_weights,
        )
        x = self._features(x)
        roots = self._blocks_of_roots()
        walk = self._walker()

        def add_block(
            number: Value, carried: list[Value], given: list[Value]
        ) -> tuple[None, list[Value], list[Value]]:
            leaves = walk(given[0], ops.take(ops.constant(roots), number))
            # The trees that fill up the last block get the last row, which holds no votes.
            is_real = number * roots.shape[1] + ops.iota(roots.shape[1]) < len(self.roots)
            leaves = ops.where(is_real, leaves, -1)
            block_votes = ops.cast(ops.take(ops.constant(votes), leaves), dtypes.float64)
            return None, [ops.elementwise(function, carried[0], ops.reduce(function, block_votes, [1]))], []

        (total,), _ = ops.loop(
            add_block, [ops.full((x.shape[0], targets), nothing, dtypes.float64)], [x], len(roots)
        )
        if function != "add":
            return ops.where(ops.equal(total, nothing), 0, total)
        return total / len(self.roots) if aggregate == "AVERAGE" else total

    def _features(self, x: Value) -> Value:
        """In a type that holds both them and the thresholds exactly."""
        is_narrow = dtypes.is_float(x.dtype) and max(x.dtype.itemsize, self.thresholds.itemsize) <= 4
        x = as_rows(x, dtypes.float32 if is_narrow else dtypes.float64)
        if self.features.min(initial=0) < 0:
            raise ModelError("a feature id is negative")
        needed = int(self.features.max(initial=0)) + 1
        if not current().guards.at_most(needed, x.shape[1]):
            raise misfit(
                f"the trees read {needed} features; a row has {dims.example(x.shape[1])}", x.shape[1]
            )
        return x

    def _blocks_of_roots(self) -> np.ndarray:
        if not len(self.roots):
            raise ModelError("there are no trees")
        blocks = math.ceil(len(self.roots) / BLOCK)
        trees_per_block = math.ceil(len(self.roots) / blocks)
        return np.resize(self.roots, (blocks, trees_per_block))

    def _walker(self) -> Callable[[Value, Value], Value]:
        """A function from `[rows, features]` and some roots to the leaves reached, `[rows, trees]`."""
        depth, leaves = self._depth(), self.leaf_count
        features, thresholds = (np.pad(table, (leaves, 0)) for table in (self.features, self.thresholds))
        following = np.append(np.arange(leaves).repeat(4), self.successors)  # a leaf leads to itself

        def step(_: Value, carried: list[Value], given: list[Value]) -> tuple[None, list[Value], list[Value]]:
            (node,), (x,) = carried, given
            starts = ops.unsqueeze(ops.iota(x.shape[0]) * x.shape[1], 1)
            value = ops.take(ops.flatten(x), starts + ops.take(ops.constant(features), node))
            threshold = ops.cast(ops.take(ops.constant(thresholds), node), x.dtype)
            first = node * 4  # a node's successors: below, at and above the threshold, and for NaN
            place = ops.where(value > threshold, first + 2, ops.where(value < threshold, first, first + 1))
            place = ops.where(ops.is_nan(value), first + 3, place)
            return None, [ops.take(ops.constant(following), place)], []

        def walk(x: Value, roots: Value) -> Value:
            start = ops.broadcast_to(roots, (x.shape[0], *roots.shape))
            (reached,), _ = ops.loop(step, [start], [x], depth)
            return reached

        return walk

    def _depth(self) -> int:
        level = self.roots
        for depth in range(len(self.successors) + 1):
            branches = np.unique(level[level >= self.leaf_count]) - self.leaf_count
            if not len(branches):
                return depth
            level = self.successors[branches]
        raise ModelError("a tree has a cycle")
