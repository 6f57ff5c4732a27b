"""Lowering a subgraph, one operation after another."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import InputError
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.nnapi.registry import OPERATIONS, Call
from opkiln.frontends.nnapi.signatures import Slot
from opkiln.frontends.nnapi.syntax import Operand, Operation, Subgraph
from opkiln.graph import Value, current, dtypes
from opkiln.ops.checks import misfit, spell


def slots_of(operation: Operation) -> list[Slot]:
    return OPERATIONS[operation.type].signature.bind(operation.inputs, operation.outputs)


def lower_outputs(graph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
    values = lower_operands(graph, arguments)
    return [values[operand] for operand in graph.outputs]


def lower_operands(graph: Subgraph, arguments: Sequence[Value]) -> dict[Operand, Value]:
    """The stored values of all operands that have any. An opaque argument is an omitted one."""
    values = {
        operand: _as_declared(_as_argument(argument, operand), operand, f"input {position} ({operand})")
        for position, (operand, argument) in enumerate(zip(graph.inputs, arguments, strict=True))
        if argument.dtype != dtypes.opaque
    }
    values |= {each: ops.constant(each.constant) for each in graph.operands if each.constant is not None}
    for operation in graph.operations:
        with current().lowering(str(operation)):
            _lower_operation(operation, values)
    return values


def _lower_operation(operation: Operation, values: dict[Operand, Value]) -> None:
    slots = slots_of(operation)
    call = Call(slots, [_input(slot, values) for slot in slots[: len(operation.inputs)]])
    results = OPERATIONS[operation.type].lower(call)
    results = [results] if isinstance(results, Tensor | Value) else results[: len(call.outputs)]
    for slot, result in zip(call.outputs, results, strict=True):
        stored = ops.cast(result.stored if isinstance(result, Tensor) else result, slot.operand.dtype)
        values[slot.operand] = _as_declared(stored, slot.operand, str(slot))


def _input(slot: Slot, values: dict[Operand, Value]) -> Tensor | None:
    operand = slot.operand
    if operand in values:
        slot.check_rank(values[operand].rank)
        return Tensor(values[operand], operand.encoding)
    if not (operand.is_set or slot.parameter.is_optional):
        raise InputError(f"{slot} is fed None, but is not optional")
    return None


def _as_argument(value: Value, operand: Operand) -> Value:
    """A scalar may be fed as an array of one element."""
    is_lone = operand.shape == () and all(current().guards.equal(dim, 1) for dim in value.shape)
    return ops.relabel(value, ()) if is_lone else value


def _as_declared(value: Value, operand: Operand, what: str) -> Value:
    """The value with the declared extents in its type. It is an error if it has others."""
    if operand.shape is None:
        return value
    pairs = list(zip(value.shape, operand.shape, strict=False))
    if value.rank != len(operand.shape) or not all(
        declared is None or current().guards.equal(dim, declared) for dim, declared in pairs
    ):
        message = f"{what} has shape {spell(value.shape)}, but is declared as {operand.spelled_shape}"
        raise misfit(message, *value.shape)
    return ops.relabel(value, tuple(declared or dim for dim, declared in pairs))
