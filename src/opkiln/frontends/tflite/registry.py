"""The table of TFLite operators.

An operator is a function, and its signature is the schema:

    @operator("LEAKY_RELU")
    def leaky_relu(x: Tensor, *, context: OperationContext, alpha: float = 0) -> Tensor:
        return context.result.encode(ops.where(x.real < 0, x.real * alpha, x.real))

Positional parameters are the inputs. One annotated `Tensor` knows its quantization; one annotated `Value`
gets just the stored values. An omitted input arrives as None, which its annotation must allow.

Keyword-only parameters are options, by their names in the schema; those not named are ignored. A keyword
named `context` receives a `scope.OperationContext`, which has the results' encodings, the fused activation
as `bounds`, `custom_options` and `intermediates`. `context.update(position, value)` gives the variable tensor
that is input number `position` its value for later operators and for the next call.

A result is a `Tensor`, or a `Value` holding what the output stores. Custom operators are "CUSTOM:<name>".
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar, get_args, get_type_hints

from opkiln.errors import ModelError
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.graph import Value

Result = Tensor | Value | Sequence[Tensor | Value]
F = TypeVar("F", bound=Callable[..., Result])


class TfliteOperator:
    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function

    @cached_property
    def _spec(self) -> inspect.FullArgSpec:
        return inspect.getfullargspec(self.function)

    @cached_property
    def _accepted(self) -> dict[str, tuple[type, ...]]:
        return {name: get_args(hint) or (hint,) for name, hint in get_type_hints(self.function).items()}

    def __call__(self, inputs: list[Tensor | None], options: dict[str, Any], context: object) -> list[Value]:
        spec = self._spec
        # Surplus inputs are fine if they are omitted, and so are missing ones if they are optional.
        while len(inputs) > len(spec.args) and not spec.varargs:
            if inputs.pop() is not None:
                raise ModelError(f"expected at most {len(spec.args)} inputs, not {len(inputs) + 1}")
        inputs += [None] * (len(spec.args) - len(inputs))
        names = spec.args + [spec.varargs or ""] * (len(inputs) - len(spec.args))
        arguments = list(map(self._argument, range(len(inputs)), names, inputs))
        options = options | {"context": context}
        if missing := set(spec.kwonlyargs) - options.keys() - (spec.kwonlydefaults or {}).keys():
            raise ModelError(f"option {min(missing)!r} is missing")
        keywords = {name: value for name, value in options.items() if name in spec.kwonlyargs}
        result = self.function(*arguments, **keywords)
        results = [result] if isinstance(result, Tensor | Value) else result
        return [x.stored if isinstance(x, Tensor) else x for x in results]

    def _argument(self, position: int, name: str, given: Tensor | None) -> Tensor | Value | None:
        accepted = self._accepted[name]
        if given is None and type(None) not in accepted:
            raise ModelError(f"input {position} ({name}) is missing")
        return given.stored if given and Value in accepted else given


OPERATORS: dict[str, TfliteOperator] = {}


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, TfliteOperator(function)))
        return function

    return register
