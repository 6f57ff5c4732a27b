"""Host operators: Python functions on NumPy arrays, for what has no kernel (strings, sequences, NMS)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.errors import InputError
from opkiln.graph import GuardFailed, Op, TensorType, Value, current, dims, dtypes
from opkiln.graph.dims import Symbol
from opkiln.graph.resident import TENSORS


@dataclass(frozen=True, eq=False)
class Host(Op):
    label: str
    function: Callable[..., Sequence[Any]]
    types: Callable[[], list[TensorType]]
    symbols: tuple[Symbol, ...] | None
    """One for every axis of every result, or None where the result types were declared."""
    foldable = False

    @property
    def name(self) -> str:
        return f"host:{self.label}"

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols or ()

    def bound_values(self, inputs: list[Any], results: list[Any]) -> list[int]:
        return (
            [length for x in results if isinstance(x, np.ndarray) for length in x.shape]
            if self.symbols
            else []
        )

    def infer(self, *inputs: Value) -> list[TensorType]:
        return self.types()

    def reference(self, *inputs: Any) -> list[Any]:
        results = _call(self.function, inputs)
        if self.symbols is not None and list(map(kind_of, results)) != [
            (t.dtype, len(t.shape)) for t in self.types()
        ]:
            raise GuardFailed
        return results


def kind_of(thing: Any) -> tuple[np.dtype, int]:
    """The element type and rank: what a plan fixes about a value."""
    return (thing.dtype, thing.ndim) if isinstance(thing, TENSORS) else (dtypes.opaque, 0)


def _call(function: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            results = function(*inputs)
    except (ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
        raise InputError(f"{type(error).__name__}: {error}") from error
    arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
    return [x.astype(object) if isinstance(x, np.ndarray) and x.dtype.kind == "U" else x for x in arrays]


def host(
    label: str,
    function: Callable[..., Sequence[Any]],
    *inputs: Value,
    types: Sequence[TensorType] | None = None,
) -> list[Value]:
    """Call `function` on the inputs at run time. It returns a sequence of results and changes no input.

    Without `types`, the function also runs while the graph is built. Its results then show their
    element types and ranks, and every extent is a new symbol. A result that is not an array (a list,
    None) is an opaque value, which only another host operator can read.
    """
    builder = current()
    if types is not None:
        declared = list(types)
        return list(builder.node(Host(label, function, lambda: declared, None), *inputs).outputs)
    results = _call(function, [builder.example(x) for x in inputs])
    found = [
        TensorType(x.dtype, tuple(map(builder.symbol, x.shape)))
        if isinstance(x, np.ndarray)
        else TensorType(dtypes.opaque, ())
        for x in results
    ]
    symbols = tuple(symbol for type in found for dim in type.shape for symbol in dims.symbols(dim))
    outputs = builder.node(Host(label, function, lambda: found, symbols), *inputs).outputs
    builder.examples.update(zip(outputs, results, strict=True))
    return list(outputs)
