"""Moves views out of the way, so that transposes cancel and arithmetic meets the kernel before it.

A channels-first model lowers to `transpose(conv(transpose(x)))` for every layer. Each transpose is
pushed down through the operations that do not care about layout, until it meets its inverse:

    transpose(relu(transpose(y, p)), inverse(p))  ->  relu(y)

A reshape after a matmul moves the other way, up to the matmul's left operand. The arithmetic on both sides of
it can then fuse into the matmul's epilogue.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from opkiln import ops
from opkiln.graph import Dim, Node, Op, Shape, Value, current, dims
from opkiln.graph.rewrite import Uses
from opkiln.ops.views import inverse
from opkiln.passes.matching import is_row

T = TypeVar("T")
_MAX_EPILOGUE = 48
"""More operations than this would not all fuse into a matmul anyway."""


def sink_views(node: Node, uses: Uses) -> Value | None:
    if node.is_constant or not node.inputs:
        return None
    x = node.inputs[0]
    match node.op:
        case ops.Transpose(perm) if isinstance(x.op, ops.Transpose):
            return ops.transpose(x, perm)
        case ops.Reshape(shape) if isinstance(x.op, ops.Transpose):
            return _reshape_first(x.inputs[0], x.op.perm, shape)
        case ops.Reshape(shape) if shape and x.rank and shape[-1] == x.shape[-1] and len(shape) > 1:
            return _reshape_matmul_rows(x, shape, uses) if _is_matmul_epilogue(x, uses) else None
        case ops.Pointwise():
            candidates = [y for y in node.inputs if y.shape == node.output.shape]
        case ops.Concat():
            candidates = list(node.inputs)
        case ops.Pad() | ops.Slice() | ops.Reduce() | ops.Take():
            candidates = [x]
        case _:
            return None
    # A transpose that keeps the last axis costs its readers nothing, so it can stay where it is.
    for y in candidates:
        if isinstance(y.op, ops.Transpose) and not y.is_constant and y.op.perm[-1] != y.rank - 1:
            return _sink_transpose(node, y.op.perm)
    return None


def _reshape_first(x: Value, perm: tuple[int, ...], shape: Shape) -> Value | None:
    """`reshape(transpose(x, perm), shape)` as a transpose of a reshape.

    That is possible if the reshape only splits and merges axes within each of `_unbroken_runs`.
    """
    runs = _unbroken_runs(x.shape, perm)
    if len(runs) <= 1:
        return ops.relabel(x, shape)
    origins: list[int] = []  # for each axis of `shape`, the first axis of the run that it comes from
    covered: Dim = 1  # how many elements of the first run the axes so far account for
    for dim in shape:
        if not runs:
            if dim != 1:
                return None
            origins.append(origins[-1])
            continue
        origins.append(runs[0][0])
        covered *= dim
        if covered == dims.product(x.shape[axis] for axis in runs[0]):
            runs, covered = runs[1:], 1
    if runs:
        return None
    order = sorted(range(len(shape)), key=lambda axis: origins[axis])
    return ops.transpose(ops.relabel(x, tuple(shape[axis] for axis in order)), inverse(order))


def _unbroken_runs(shape: Shape, perm: tuple[int, ...]) -> list[list[int]]:
    """The groups of axes that stay neighbours: `[[0], [2, 3], [1]]` for the permutation (0, 2, 3, 1).

    Axes of length 1 are left out.
    """
    long_axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    next_axis = dict(itertools.pairwise(long_axes))
    runs: list[list[int]] = []
    for axis in perm:
        if axis not in long_axes:
            continue
        if runs and next_axis.get(runs[-1][-1]) == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _sink_transpose(node: Node, perm: tuple[int, ...]) -> Value | None:
    """The same node on inputs with `perm` undone, followed by `perm`."""
    back = inverse(perm)

    def untransposed(items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[axis] for axis in back)

    inputs = [ops.transpose(x, back) if x.rank == len(perm) else x for x in node.inputs]
    op: Op
    match op := node.op:
        case ops.Concat(axis):
            op = ops.Concat(perm[axis])
        case ops.Pad(before, after):
            op = ops.Pad(untransposed(before), untransposed(after))
        case ops.Slice(starts, sizes, steps):
            op = ops.Slice(untransposed(starts), untransposed(sizes), untransposed(steps))
        case ops.Reduce(function, axes):
            op = ops.Reduce(function, tuple(sorted(perm[axis] for axis in axes)))
        case ops.Take(axis):
            if node.inputs[1].rank != 1:
                return None
            op = ops.Take(perm[axis])
    return ops.transpose(current().apply(op, *inputs), perm)


def _is_matmul_epilogue(x: Value, uses: Uses) -> bool:
    """Whether `x` is a product with one matrix, then arithmetic with constant rows, with no other readers."""
    for _ in range(_MAX_EPILOGUE):
        if uses[x] != 1 or not isinstance(x.op, ops.Pointwise):
            break
        others = [y for y in x.inputs if not (y.is_constant and is_row(y))]
        if len(others) != 1 or others[0].shape != x.shape:
            return False
        (x,) = others
    return uses[x] == 1 and isinstance(x.op, ops.MatMul) and x.inputs[1].rank == 2 and not x.is_constant


def _reshape_matmul_rows(x: Value, shape: Shape, uses: Uses) -> Value:
    """Builds the matmul and its epilogue again, with the left operand's rows reshaped to those of `shape`."""
    if x.is_constant:
        return ops.relabel(x, (1,) * (len(shape) - 1) + x.shape[-1:]) if x.rank else x
    assert x.node is not None
    if isinstance(x.op, ops.MatMul):
        a, b = x.inputs
        inputs = [ops.relabel(a, (*shape[:-1], a.shape[-1])), b]
    else:
        inputs = [_reshape_matmul_rows(y, shape, uses) for y in x.inputs]
    current().sources = x.node.sources
    return current().apply(x.node.op, *inputs)
