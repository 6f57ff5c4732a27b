"""The table of operations. Each is one function, registered with its signature:

    @operation("SOFTMAX", "input:T[1-4] beta:float | axis:int -> output:T", T=FLOAT + QUANT8)
    def softmax(call: NnapiCall) -> Tensor:
        logits = call["input"].real * call["beta"].real
        return call.result.encode(ops.softmax(logits, call.integer("axis", -1)))

A parameter is `name:kind`. An operation with several forms lists them all.

    T, W, ...      a keyword's types. Operands that share a one-letter keyword must have the same type
    same           the type, scale and zero point of the first tensor
    int, bool      scalars; so is `float`: FLOAT16 if the first tensor is float16, otherwise FLOAT32
    ints, bools    TENSOR_INT32, TENSOR_BOOL8; there are also `subgraph` and `any`
    [4], [1-4]     after the kind: the rank
    ?              at the end: the operand may be omitted, and keeps its position
    *name:kind     one or more operands, or with `?`, any number
    |              the list may end here

`check=` names a function of `DeclaredOperands` for the rules that a signature cannot state. It runs when the
model is finished. The operation's function runs when a plan is made, and reads its `NnapiCall` by name or by
input position. It returns a `Tensor` or stored `Value` for each output; surplus ones are dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile.tensors import RELU, RELU1, RELU6, UNBOUNDED, Bounds, Encoding, Tensor
from opkiln.frontends.nnapi.signatures import OperandSlot, OperationSignature, Types
from opkiln.frontends.nnapi.syntax import NnapiOperand
from opkiln.graph import Dim, Value, current
from opkiln.graph.dims import example

Key = str | int
T = TypeVar("T")


class DeclaredOperands:
    """One operation's operands, as the model declares them."""

    def __init__(self, slots: Sequence[OperandSlot]) -> None:
        self.slots = slots
        self.inputs = [slot for slot in slots if slot.side == "input"]
        self.outputs = [slot for slot in slots if slot.side == "output"]

    def named(self, key: Key) -> list[OperandSlot]:
        if isinstance(key, int):
            return self.inputs[key : key + 1]
        return [slot for slot in self.slots if slot.parameter.name == key]

    def __contains__(self, key: Key) -> bool:
        """Whether the operand is listed and not omitted."""
        return any(not slot.operand.is_omitted for slot in self.named(key))

    def operand(self, key: Key) -> NnapiOperand:
        return self.named(key)[0].operand

    def label(self, key: Key) -> str:
        return str(self.named(key)[0])

    def error(self, key: Key, complaint: str) -> ModelError:
        """`complaint` continues a sentence that starts with the operand."""
        return ModelError(f"{self.label(key)} {complaint}")

    def require_quantization(self, key: Key, scale: float, zero_point: int, rule: str = "expected") -> None:
        operand = self.operand(key)
        if not np.isclose(operand.scale, scale, rtol=1e-5, atol=0) or operand.zero_point != zero_point:
            found = f"scale {operand.scale:g} and zero point {operand.zero_point}"
            raise self.error(key, f"has {found}; {rule} {scale:g} and {zero_point}")


class NnapiCall(DeclaredOperands):
    """The operands with their values. Any of them may be known only at run time."""

    def __init__(self, slots: Sequence[OperandSlot], values: Sequence[Tensor | None]) -> None:
        super().__init__(slots)
        self._values = values

    def __contains__(self, key: Key) -> bool:
        return any(
            slot.side == "output" or self._values[slot.position] is not None for slot in self.named(key)
        )

    def __getitem__(self, key: Key) -> Tensor:
        if (tensor := self.get(key)) is None:
            raise self.error(key, "is omitted, but is needed here")
        return tensor

    def get(self, key: Key) -> Tensor | None:
        """None for an input that is omitted or beyond the end of the list."""
        return next(iter(self.each(key)), None)

    def each(self, key: Key) -> list[Tensor]:
        """The inputs of a repeated parameter."""
        found = (self._values[slot.position] for slot in self.named(key) if slot.side == "input")
        return [tensor for tensor in found if tensor is not None]

    @property
    def results(self) -> list[Encoding]:
        return [slot.operand.encoding for slot in self.outputs]

    @property
    def result(self) -> Encoding:
        return self.results[0]

    def dim(self, key: Key, at_least: int | None = None) -> Dim:
        """A size, which may change from call to call without a new plan."""
        return self.dims(key, 1, at_least)[0]

    def dims(self, key: Key, count: int | None = None, at_least: int | None = None) -> list[Dim]:
        found = ops.dims_of(self[key].stored)
        if count is not None and len(found) != count:
            raise self.error(key, f"has {len(found)} elements; expected {count}")
        for dim in found:
            if at_least is not None and not current().guards.at_most(at_least, dim):
                raise self.error(key, f"holds {example(dim)}; expected at least {at_least}")
        return found

    def integer(self, key: Key, default: int | None = None, at_least: int | None = None) -> int:
        """An axis, a stride or a mode. Each value gets a plan of its own, here and below."""
        if default is not None and key not in self:
            return default
        return self.integers(key, 1, at_least)[0]

    def integers(self, key: Key, count: int | None = None, at_least: int | None = None) -> list[int]:
        return list(map(current().guards.fix, self.dims(key, count, at_least)))

    def flag(self, key: Key) -> bool:
        """False if the operand is absent."""
        return bool(self.integer(key, 0))

    def number(self, key: Key) -> float:
        return float(ops.value_of(self[key].stored).item())

    def choice(self, key: Key, choices: dict[int, T]) -> T:
        code = self.integer(key)
        if code not in choices:
            raise self.error(key, f"holds {code}; expected one of {list(choices)}")
        return choices[code]

    def axis(self, key: Key, rank: int) -> int:
        """Counted from the front. The last one if the operand is absent."""
        return self.axes(key, rank)[0] if key in self else rank - 1

    def axes(self, key: Key, rank: int) -> list[int]:
        axes = self.integers(key)
        for axis in axes:
            if not -rank <= axis < rank:
                raise self.error(key, f"holds axis {axis}, which is out of range for rank {rank}")
        return [axis % rank for axis in axes]

    def bounds(self, key: Key = "activation") -> Bounds:
        return self.choice(key, {0: UNBOUNDED, 1: RELU, 2: RELU1, 3: RELU6})

    def image(self, key: Key = "input") -> Tensor:
        """A tensor as channels-last, whatever the parameter `layout` says."""
        x = self[key]
        return x.with_stored(ops.move_axis(x.stored, 1, -1)) if self.flag("layout") else x

    def laid_out(self, image: Tensor) -> Tensor:
        """A channels-last result in the layout that the parameter `layout` asks for."""
        return image.with_stored(ops.move_axis(image.stored, -1, 1)) if self.flag("layout") else image


def at_least_1d(x: Value) -> Value:
    """An operation that removes every axis gives shape [1]."""
    return x if x.rank else ops.relabel(x, (1,))


Lower = Callable[[NnapiCall], Tensor | Value | Sequence[Tensor | Value]]
Check = Callable[[DeclaredOperands], None]


@dataclass(frozen=True)
class OperationDefinition:
    signature: OperationSignature
    check: Check | None
    lower: Lower


OPERATIONS: dict[str, OperationDefinition] = {}


def operation(name: str, *forms: str, check: Check | None = None, **families: Types) -> Callable[[T], T]:
    def register(lower: Any) -> Any:
        OPERATIONS[name] = OperationDefinition(OperationSignature(forms, families), check, lower)
        return lower

    return register
