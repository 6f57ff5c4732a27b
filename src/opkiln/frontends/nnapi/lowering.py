"""Lowering a subgraph, one operation after another."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import InputError
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.frontends.nnapi.registry import OPERATIONS, NnapiCall
from opkiln.frontends.nnapi.signatures import OperandSlot
from opkiln.frontends.nnapi.syntax import NnapiOperand, NnapiOperation, NnapiSubgraph
from opkiln.graph import Value, current, dtypes
from opkiln.ops.checks import misfit, spell


def slots_of(operation: NnapiOperation) -> list[OperandSlot]:
    return OPERATIONS[operation.type].signature.bind(operation.inputs, operation.outputs)


def lower_outputs(graph: NnapiSubgraph, arguments: Sequence[Value]) -> list[Value]:
    values = lower_operands(graph, arguments)
    return [values[operand] for operand in graph.outputs]


def lower_operands(graph: NnapiSubgraph, arguments: Sequence[Value]) -> dict[NnapiOperand, Value]:
    """The stored values of all operands that have any. An opaque argument is an omitted one."""
    values = {}
    for position, (operand, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
        if argument.dtype != dtypes.opaque:
            what = f"input {position} ({operand})"
            values[operand] = _as_declared(_as_argument(argument, operand), operand, what)
    for operand in graph.operands:
        if operand.constant is not None:
            values[operand] = ops.constant(operand.constant)
    for operation in graph.operations:
        with current().lowering(str(operation)):
            _lower_operation(operation, values)
    return values


def _lower_operation(operation: NnapiOperation, values: dict[NnapiOperand, Value]) -> None:
    slots = slots_of(operation)
    call = NnapiCall(slots, [_input(slot, values) for slot in slots[: len(operation.inputs)]])
    results = OPERATIONS[operation.type].lower(call)
    results = [results] if isinstance(results, Tensor | Value) else results[: len(call.outputs)]
    for slot, result in zip(call.outputs, results, strict=True):
        stored = ops.cast(result.stored if isinstance(result, Tensor) else result, slot.operand.dtype)
        values[slot.operand] = _as_declared(stored, slot.operand, str(slot))


def _input(slot: OperandSlot, values: dict[NnapiOperand, Value]) -> Tensor | None:
    operand = slot.operand
    if operand in values:
        slot.check_rank(values[operand].rank)
        return Tensor(values[operand], operand.encoding)
    if not (operand.is_set or slot.parameter.is_optional):
        raise InputError(f"{slot} is fed None, but is not optional")
    return None


def _as_argument(value: Value, operand: NnapiOperand) -> Value:
    """A scalar may be fed as an array of one element."""
    is_scalar = operand.shape == () and all(current().guards.equal(dim, 1) for dim in value.shape)
    return ops.relabel(value, ()) if is_scalar else value


def _as_declared(value: Value, operand: NnapiOperand, what: str) -> Value:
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
