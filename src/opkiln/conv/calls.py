"""Convolutions on arrays."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from opkiln.backends.gpu.opening import open_device
from opkiln.conv import memory
from opkiln.conv.execution import BackendChoice, Execution, exact_solver, execution
from opkiln.conv.problem import Direction, Problem
from opkiln.errors import InputError, ResourceError
from opkiln.session.devices import adopt, is_on_gpu, shared
from opkiln.system.memory import available_memory

Rounding = Literal["nearest", "stochastic"]
_OVERLAP_WORK = 1 << 12
"""A limit on NumPy's effort to decide whether two strided arrays overlap, which can be exponential."""


class Options(TypedDict, total=False):
    """The keywords that `forward` and the two gradients take besides those that they name."""

    transposed: bool
    output_padding: int | Sequence[int]
    round_to: Any
    rounding: Rounding
    seed: int
    threads: int
    out: np.ndarray | None


def forward(
    x: np.ndarray,
    w: np.ndarray,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[Any] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: Any = None,
    scale: float = 1.0,
    solver: str | None = None,
    backend: str = "cpu",
    **options: Unpack[Options],
) -> np.ndarray:
    """`x` convolved with `w`, times `scale`, rounded once to `out_dtype`, which is by default that of `x`."""
    x, w = _tensor("x", x), _tensor("w", w)
    settings = stride, padding, dilation, groups, layout, out_dtype, scale, solver, backend
    return _call(Direction.FORWARD, x.shape, w.shape, x, w, *settings, **options)


def backward_data(
    dy: np.ndarray, w: np.ndarray, x_shape: Sequence[int], *settings: Any, **keywords: Any
) -> np.ndarray:
    """The gradient of `x`. The other arguments are those of the `forward` call."""
    dy, w = _tensor("dy", dy), _tensor("w", w)
    return _call(Direction.BACKWARD_DATA, x_shape, w.shape, dy, w, *settings, **keywords)


def backward_weights(
    dy: np.ndarray, x: np.ndarray, w_shape: Sequence[int], *settings: Any, **keywords: Any
) -> np.ndarray:
    """The gradient of `w`. The other arguments are those of the `forward` call."""
    dy, x = _tensor("dy", dy), _tensor("x", x)
    return _call(Direction.BACKWARD_WEIGHTS, x.shape, w_shape, dy, x, *settings, **keywords)


def _call(
    direction: Direction,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    first: np.ndarray,
    second: np.ndarray,
    /,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[Any] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: Any = None,
    scale: float = 1.0,
    solver: str | None = None,
    backend: str = "cpu",
    *,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    round_to: Any = None,
    out: np.ndarray | None = None,
    **how: Any,
) -> np.ndarray:
    target = shared(out) if is_on_gpu(out) else out
    problem = Problem(
        x_shape,
        w_shape,
        (first.dtype, second.dtype),
        direction,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        out_dtype=getattr(target, "dtype", None) if out_dtype is None else out_dtype,
        transposed=transposed,
        output_padding=output_padding,
        round_to=round_to,
    )
    return run(problem, first, second, scale=scale, solver=solver, backend=backend, out=out, **how)


def run(
    problem: Problem,
    first: np.ndarray,
    second: np.ndarray,
    *,
    scale: float = 1.0,
    rounding: Rounding = "nearest",
    seed: int = 0,
    solver: str | None = None,
    backend: str = "cpu",
    threads: int = 0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Computes a problem on its two operands."""
    if rounding not in ("nearest", "stochastic"):
        raise InputError(f"rounding is 'nearest' or 'stochastic', not {rounding!r}")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"the seed must be a whole number from 0, not {seed!r}")
    factor = _scale(scale)
    first, second = map(
        _operand, problem.operand_names, (first, second), problem.operand_shapes, problem.operand_types
    )
    choice = BackendChoice(backend, threads)
    chosen = execution(problem, choice, solver)
    if solver is None and chosen.rounding_would_show(first, second):
        chosen = execution(problem, choice, exact_solver(problem, choice).name)
    random_seed = int(seed) if rounding == "stochastic" else None
    if any(map(is_on_gpu, (first, second, out))):
        return _run_on_gpu(chosen, first, second, out, factor, random_seed)
    out = _new_result(chosen) if out is None else _checked_result(problem, out, first, second)
    chosen.run(first, second, np.asarray(out), factor, random_seed)
    return out


def _run_on_gpu(chosen: Execution, first: Any, second: Any, out: Any, scale: float, seed: int | None) -> Any:
    if not chosen.takes_gpu:
        raise InputError('a tensor is on the GPU, which only backend="gpu" can use')
    device, problem = open_device(), chosen.problem
    first, second = (x if is_on_gpu(x) else device.upload(x) for x in (first, second))
    target = device.empty(problem.result_shape, problem.out_dtype) if out is None else shared(out)
    _require_shape_and_type("out", target, problem.result_shape, problem.out_dtype)
    for name, x in zip(problem.operand_names, (first, second), strict=True):
        if x.overlaps(target):
            raise InputError(f"out overlaps {name}, which would be overwritten while it is read")
    chosen.run_on_gpu(first, second, target, scale, seed)
    return target if out is None else out


def _scale(scale: Any) -> float:
    try:
        if not isinstance(scale, str | bytes):
            return float(np.asarray(scale).item())
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"scale must be one number, not {scale!r}")


def _tensor(name: str, x: Any) -> Any:
    if is_on_gpu(x):
        return adopt(x)
    if not hasattr(x, "__array__"):
        raise InputError(f"{name} is a {type(x).__name__}; expected a NumPy array")
    try:
        return np.asarray(x)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as a NumPy array: {error}") from error


def _require_shape_and_type(name: str, x: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if x.shape != shape or x.dtype.newbyteorder("=") != dtype:
        raise InputError(f"{name} is {x.dtype}{list(x.shape)}; this convolution takes {dtype}{list(shape)}")


def _operand(name: str, x: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Checked, and copied only if its byte order or alignment is not the machine's."""
    x = _tensor(name, x)
    _require_shape_and_type(name, x, shape, dtype)
    if is_on_gpu(x) or (x.dtype.isnative and not any(stride % x.itemsize for stride in x.strides)):
        return x
    require_room(x.nbytes, f"a copy of {name} in this machine's byte order and alignment")
    return x.astype(dtype)


def _new_result(chosen: Execution) -> np.ndarray:
    problem = chosen.problem
    what = f"the result, {problem.out_dtype}{list(problem.result_shape)},"
    require_room(problem.result_bytes, what, "; a numpy.memmap as out= can be larger")
    try:
        return np.empty(problem.result_shape, problem.out_dtype)
    except MemoryError:
        raise ResourceError(f"{what} needs {problem.result_bytes:,} bytes, which are not free") from None


def _checked_result(problem: Problem, out: Any, *operands: np.ndarray) -> np.ndarray:
    expected = f"{problem.out_dtype}{list(problem.result_shape)}"
    if not isinstance(out, np.ndarray):
        raise InputError(f"out is a {type(out).__name__}; expected a NumPy array, {expected}")
    if (out.dtype, out.shape) != (problem.out_dtype, problem.result_shape):
        raise InputError(f"out is {out.dtype}{list(out.shape)}; the result is {expected}")
    if not out.flags.writeable:
        raise InputError("out is read-only")
    for name, x in zip(problem.operand_names, operands, strict=True):
        if np.may_share_memory(out, x, max_work=_OVERLAP_WORK):  # type: ignore[arg-type]
            raise InputError(f"out overlaps {name}, which would be overwritten while it is read")
    return out


def require_room(needed: int, what: str, advice: str = "") -> None:
    if needed > memory.RESERVE and needed > (available := available_memory()):
        raise ResourceError(f"{what} needs {needed:,} bytes, and {available:,} are available{advice}")
