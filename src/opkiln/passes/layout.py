"""Moves views out of the way, so that transposes cancel and arithmetic meets the kernel before it.

A channels-first model lowers to `transpose(conv(transpose(x)))` for every layer. Each transpose is
pushed down through the operations that do not care about layout, until it meets its inverse.
"""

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
            return _regroup_rows(x, shape, uses) if _ends_a_matmul(x, uses) else None
        case ops.Pointwise():
            leaders = [y for y in node.inputs if y.shape == node.output.shape]
        case ops.Concat():
            leaders = list(node.inputs)
        case ops.Pad() | ops.Slice() | ops.Reduce() | ops.Take():
            leaders = [x]
        case _:
            return None
    # A transpose that keeps the last axis costs its readers nothing, so it can stay where it is.
    perms = [y.op.perm for y in leaders if isinstance(y.op, ops.Transpose) and not y.is_constant]
    perm = next((perm for perm in perms if perm[-1] != len(perm) - 1), ())
    return _before_transpose(node, perm) if perm else None


def _reshape_first(x: Value, perm: tuple[int, ...], shape: Shape) -> Value | None:
    """`reshape(transpose(x, perm), shape)` as a transpose of a reshape, if no merged axes come apart."""
    runs: list[list[int]] = []  # axes of x that stay neighbours
    long = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    for axis in (axis for axis in perm if axis in long):
        follows = runs and long.index(axis) == long.index(runs[-1][-1]) + 1
        runs.append([*runs.pop(), axis] if follows else [axis])
    if len(runs) <= 1:
        return ops.relabel(x, shape)
    origins: list[int] = []  # for each new axis, the first axis of its run
    covered: Dim = 1
    for dim in shape:
        if not runs and dim != 1:
            return None
        origins.append(runs[0][0] if runs else origins[-1])
        covered *= dim
        if runs and covered == dims.product(x.shape[axis] for axis in runs[0]):
            runs, covered = runs[1:], 1
    if runs:
        return None
    order = sorted(range(len(shape)), key=origins.__getitem__)
    return ops.transpose(ops.relabel(x, tuple(shape[axis] for axis in order)), inverse(order))


def _before_transpose(node: Node, perm: tuple[int, ...]) -> Value | None:
    back = inverse(perm)

    def undo(items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[axis] for axis in back)

    inputs = [ops.transpose(x, back) if x.rank == len(perm) else x for x in node.inputs]
    op: Op
    match op := node.op:
        case ops.Concat(axis):
            op = ops.Concat(perm[axis])
        case ops.Pad(before, after):
            op = ops.Pad(undo(before), undo(after))
        case ops.Slice(starts, sizes, steps):
            op = ops.Slice(undo(starts), undo(sizes), undo(steps))
        case ops.Reduce(function, axes):
            op = ops.Reduce(function, tuple(sorted(perm[axis] for axis in axes)))
        case ops.Take(axis):
            if node.inputs[1].rank != 1:
                return None
            op = ops.Take(perm[axis])
    return ops.transpose(current().apply(op, *inputs), perm)


def _ends_a_matmul(x: Value, uses: Uses) -> bool:
    """Whether `x` is a product with one matrix, then arithmetic with rows such as a bias, all unshared."""
    for _ in range(_MAX_EPILOGUE):
        if uses[x] != 1 or not isinstance(x.op, ops.Pointwise):
            break
        others = [y for y in x.inputs if not (y.is_constant and is_row(y))]
        if len(others) != 1 or others[0].shape != x.shape:
            return False
        (x,) = others
    return uses[x] == 1 and isinstance(x.op, ops.MatMul) and x.inputs[1].rank == 2 and not x.is_constant


def _regroup_rows(x: Value, shape: Shape, uses: Uses) -> Value:
    """The same computation on rows that are grouped as `shape` from the start."""
    if x.is_constant:
        return ops.relabel(x, (1,) * (len(shape) - 1) + x.shape[-1:]) if x.rank else x
    assert x.node is not None
    if isinstance(x.op, ops.MatMul):
        a, b = x.inputs
        inputs = [ops.relabel(a, (*shape[:-1], a.shape[-1])), b]
    else:
        inputs = [_regroup_rows(y, shape, uses) for y in x.inputs]
    current().sources = x.node.sources
    return current().apply(x.node.op, *inputs)
