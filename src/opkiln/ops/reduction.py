"""Operations that combine the elements along axes. Narrow floats are summed in float32."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opkiln.errors import ModelError
from opkiln.graph import DType, Op, TensorType, Value, current, dims, dtypes
from opkiln.ops.arithmetic import cast, widen
from opkiln.ops.checks import misfit, normalize_axes, normalize_axis, require_float
from opkiln.ops.views import move_axis, relabel, squeeze

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(function: str, dtype: DType) -> float:
    """The result of combining no elements."""
    lowest, highest = dtypes.extremes(dtype)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[function]


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(dtypes.arithmetic_type(x.dtype), copy=False)


@dataclass(frozen=True)
class Reduce(Op):
    """Combines with "add", "mul", "max" or "min". The reduced axes stay, with length 1."""

    function: str
    axes: tuple[int, ...]

    def infer(self, x: Value) -> TensorType:
        return TensorType(x.dtype, tuple(1 if i in self.axes else dim for i, dim in enumerate(x.shape)))

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = _widened(x)
        # NumPy sums pairwise only along the last axis, so sums need the wider type to be as good on all.
        dtype = np.float64 if self.function == "add" and x.dtype.kind == "f" else x.dtype
        start = identity(self.function, x.dtype)
        return _UFUNCS[self.function].reduce(x, self.axes, dtype, keepdims=True, initial=start)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The index of the first "max" or "min" along the last axis, which is dropped. NaN beats any number."""

    function: str

    def infer(self, x: Value) -> TensorType:
        return TensorType(dtypes.int64, x.shape[:-1])

    def reference(self, x: np.ndarray) -> np.ndarray:
        return (np.argmax if self.function == "max" else np.argmin)(_widened(x), -1)


@dataclass(frozen=True)
class Accumulate(Op):
    """Running sums ("add") or products ("mul") along the last axis."""

    function: str

    def infer(self, x: Value) -> TensorType:
        return x.type

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = _widened(x)
        return _UFUNCS[self.function].accumulate(x, -1, x.dtype)


@dataclass(frozen=True)
class ArgSort(Op):
    """The indices that sort the last axis. The sort is stable, and NaN counts as largest."""

    descending: bool

    def infer(self, x: Value) -> TensorType:
        return TensorType(dtypes.int64, x.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if not self.descending:
            return np.argsort(_widened(x), kind="stable")
        # Reversing both the input and the result keeps equal elements in their order.
        from_end = np.argsort(_widened(x)[..., ::-1], kind="stable")[..., ::-1]
        return x.shape[-1] - 1 - from_end


@dataclass(frozen=True)
class Softmax(Op):
    """Along the last axis; with `log`, its logarithm."""

    log: bool = False

    def infer(self, x: Value) -> TensorType:
        return x.type

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = _widened(x)
        shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
        if not self.log:
            return np.exp(shifted) / np.exp(shifted).sum(-1, np.float64, keepdims=True).astype(x.dtype)
        # The largest term, 1, stays out of the sum, so that a dominant class keeps its small loss.
        others = np.where(shifted == 0, 0, np.exp(shifted)).sum(-1, np.float64, keepdims=True)
        ties = (shifted == 0).sum(-1, keepdims=True) - 1
        return shifted - np.log1p(others + ties).astype(x.dtype)


@dataclass(frozen=True)
class Normalize(Op):
    """`x / sqrt(mean(x * x) + epsilon)` along the last axis; with `center`, of `x - mean(x)`."""

    epsilon: float
    center: bool = True

    def infer(self, x: Value) -> TensorType:
        return x.type

    def reference(self, x: np.ndarray) -> np.ndarray:
        wide, count = x.astype(np.float64), max(x.shape[-1], 1)
        if self.center:
            wide = wide - wide.sum(-1, keepdims=True) / count
        return wide / np.sqrt((wide * wide).sum(-1, keepdims=True) / count + self.epsilon)


def _require_numbers(x: Value, allow_bool: bool = False) -> None:
    if not (dtypes.is_number(x.dtype) or (allow_bool and x.dtype == dtypes.bool_)):
        raise ModelError(f"cannot reduce {dtypes.name(x.dtype)} values")


def reduce(function: str, x: Value, axes: Iterable[int] | None = None, keepdims: bool = False) -> Value:
    """`axes=None` reduces all axes; an empty list, none."""
    _require_numbers(x, allow_bool=function in ("max", "min"))
    axes = normalize_axes(range(x.rank) if axes is None else axes, x.rank)
    result = current().apply(Reduce(function, axes), x) if axes else x
    return result if keepdims else squeeze(result, *axes)


def mean(x: Value, axes: Iterable[int] | None = None, keepdims: bool = False) -> Value:
    axes = normalize_axes(range(x.rank) if axes is None else axes, x.rank)
    count = dims.product(x.shape[axis] for axis in axes)
    if dtypes.is_float(x.dtype):
        wide = widen(x)
    else:
        wide = x if x.dtype.itemsize == 8 else cast(x, dtypes.int64)
        count = dims.maximum(count, 1)
    result = cast(reduce("add", wide, axes, keepdims=True) / count, x.dtype)
    return result if keepdims else squeeze(result, *axes)


def arg_reduce(function: str, x: Value, axis: int, keepdims: bool = False) -> Value:
    _require_numbers(x, allow_bool=True)
    axis = normalize_axis(axis, x.rank)
    if not current().guards.at_most(1, x.shape[axis]):
        raise misfit(f"an empty axis has no arg{function}", x.shape[axis])
    result = current().apply(ArgReduce(function), move_axis(x, axis, -1))
    return relabel(result, (*x.shape[:axis], 1, *x.shape[axis + 1 :])) if keepdims else result


def _along_axis(op: Op, x: Value, axis: int) -> Value:
    return move_axis(current().apply(op, move_axis(x, axis, -1)), -1, axis)


def accumulate(function: str, x: Value, axis: int) -> Value:
    _require_numbers(x)
    return _along_axis(Accumulate(function), x, axis)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    _require_numbers(x)
    return _along_axis(ArgSort(descending), x, axis)


def softmax(x: Value, axis: int = -1, log: bool = False) -> Value:
    require_float(x, "softmax")
    return _along_axis(Softmax(log), x, axis)


def normalize(x: Value, epsilon: float, center: bool = True) -> Value:
    """Along the last axis."""
    require_float(x, "normalisation")
    return _along_axis(Normalize(float(epsilon), center), x, -1)
