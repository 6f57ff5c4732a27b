"""Checks that building functions make on their arguments."""

from collections.abc import Iterable

from opkiln.errors import InputError, ModelError
from opkiln.graph import Dim, Expr, Shape, Value, current, dims, dtypes


def spell(shape: Iterable[Dim]) -> str:
    """A shape as the user sees it in this call."""
    return str([dims.example(dim) for dim in shape])


def misfit(message: str, *involved: Dim) -> InputError | ModelError:
    """The error for sizes that do not fit: `InputError` if one depends on the inputs, else `ModelError`."""
    return (InputError if any(isinstance(dim, Expr) for dim in involved) else ModelError)(message)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    if not current().guards.equal(a, b):
        raise misfit(f"{what}: {dims.example(a)} does not match {dims.example(b)}", a, b)


def require_shape(x: Value, shape: Shape, what: str) -> None:
    if x.rank != len(shape) or not all(map(current().guards.equal, x.shape, shape)):
        raise misfit(f"{what} has shape {spell(x.shape)}; expected {spell(shape)}", *x.shape, *shape)


def require_extents(shape: Shape, what: str = "a shape") -> None:
    if not all(current().guards.at_most(0, dim) for dim in shape):
        raise misfit(f"{what} cannot be negative: {spell(shape)}", *shape)


def require_same_type(*values: Value) -> None:
    if any(value.dtype != values[0].dtype for value in values):
        names = " and ".join(dict.fromkeys(dtypes.name(value.dtype) for value in values))
        raise ModelError(f"operands must have one element type, not {names}")


def require_float(x: Value, what: str) -> None:
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"{what} needs floating-point values, not {dtypes.name(x.dtype)}")


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Sorted, non-negative and without repeats."""
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))
