"""Operators that users write in NumPy. `import opkiln` loads this module, so it must not import onnx."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opkiln import ops
from opkiln.errors import InputError, ModelError
from opkiln.frontends.onnx.registry import Lowering
from opkiln.graph import Value
from opkiln.system import interrupts

F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


def register_operator(name: str, domain: str = "") -> Callable[[F], F]:
    """Run every ONNX node of this type with a Python function, even if opkiln has the operator itself.

        @opkiln.register_operator("ScaledTanh", domain="com.example")
        def scaled_tanh(x, *, alpha=1.0):
            return alpha * np.tanh(x)

    Inputs arrive as read-only arrays, or None where omitted, and attributes as keywords. Return an array,
    or a tuple for several outputs. The function is called once more whenever a plan is made.
    """
    if not (isinstance(name, str) and isinstance(domain, str)):
        raise InputError('name the operator: @opkiln.register_operator("Name", domain="com.example")')

    def register(function: F) -> F:
        _FUNCTIONS["" if domain == "ai.onnx" else domain, name] = function
        return function

    return register


def find(domain: str, name: str) -> Lowering | None:
    function = _FUNCTIONS.get((domain, name))
    return None if function is None else partial(_lower, function)


def _lower(
    function: Callable[..., Any], inputs: list[Value | None], attributes: dict[str, Any], context: Any
) -> list[Value | None]:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"the node does not fit the registered function: {error}") from error
    present = [x is not None for x in inputs]

    def run(*arrays: Any) -> list[Any]:
        interrupts.poll()
        given = map(_read_only, arrays)
        result = function(*(next(given) if here else None for here in present), **attributes)
        results = result if isinstance(result, tuple) else (result,)
        return [_owned(x) for x in results]

    return [*ops.host(context.syntax.op_type, run, *filter(None, inputs))]


def _read_only(x: Any) -> Any:
    return np.broadcast_to(x, x.shape) if isinstance(x, np.ndarray) else x


def _owned(x: Any) -> Any:
    """A copy, since the function may return an input or a buffer that it reuses. Lists are sequences."""
    if isinstance(x, list):
        return list(map(_owned, x))
    return x if x is None or isinstance(x, dict) else np.array(x)
