"""Calling a host operator from a graph. The operators themselves are in `opkiln.host`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.graph import GuardFailed, Op, TensorType, Value, current, dims, dtypes
from opkiln.graph.builder import Program
from opkiln.graph.dims import Symbol
from opkiln.host import registry
from opkiln.host.kinds import found_sizes, kind_of
from opkiln.host.registry import ArrayFunction, HostOperator


@dataclass(frozen=True, eq=False)
class Host(Op):
    label: str
    """What profiles call it."""
    operator: str
    attributes: Mapping[str, Any]
    bodies: tuple[Program, ...]
    """The branches or the loop's body, if it is control flow. The operator gets them as an attribute."""
    function: ArrayFunction
    """The operator, prepared with the attributes and the bodies."""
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

    def printed_attributes(self) -> dict[str, Any]:
        return {"symbols": self.symbols} if self.symbols else {}

    def bound_values(self, inputs: list[Any], results: list[Any]) -> list[int]:
        return found_sizes(results) if self.symbols else []

    def infer(self, *inputs: Value) -> list[TensorType]:
        return self.types()

    def reference(self, *inputs: Any) -> list[Any]:
        results = list(self.function(*inputs))
        planned = [(dtype, len(shape)) for dtype, shape in self.types()]
        if self.symbols is not None and list(map(kind_of, results)) != planned:
            raise GuardFailed
        return results


def host(
    operator: HostOperator | str,
    *inputs: Any,
    types: Sequence[TensorType] | None = None,
    label: str | None = None,
    bodies: Sequence[Program] = (),
    **attributes: Any,
) -> list[Value]:
    """Calls `operator` on the inputs at run time. Other keywords are its attributes.

    Without `types`, the operator also runs while the graph is built. Its results then show their
    element types and ranks, and every extent is a new symbol. A result that is not an array (a list,
    None) is an opaque value, which only another host operator can read.

    `host(label, function, *inputs)` calls any Python function instead, but the plan cannot then be saved.
    """
    if isinstance(operator, str):
        return host(registry.python_function, *inputs[1:], types=types, label=operator, function=inputs[0])
    builder = current()
    function = registry.prepare(operator.name, attributes | {"bodies": bodies} if bodies else attributes)
    described = label or operator.name.rpartition(".")[2], operator.name, attributes, tuple(bodies), function
    if types is not None:
        declared = list(types)
        return list(builder.node(Host(*described, lambda: declared, None), *inputs).outputs)
    results = function(*map(builder.example, inputs))
    found = [_type_with_new_symbols(x) for x in results]
    symbols = tuple(symbol for type in found for dim in type.shape for symbol in dims.symbols(dim))
    outputs = builder.node(Host(*described, lambda: found, symbols), *inputs).outputs
    builder.examples.update(zip(outputs, results, strict=True))
    return list(outputs)


def _type_with_new_symbols(result: Any) -> TensorType:
    if isinstance(result, np.ndarray):
        return TensorType(result.dtype, tuple(map(current().symbol, result.shape)))
    return TensorType(dtypes.opaque, ())
