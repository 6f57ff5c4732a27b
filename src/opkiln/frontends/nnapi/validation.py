"""The rules that tie a subgraph together: each operand has one source, and operations have an order."""

import graphlib
from collections.abc import Sequence

from opkiln.errors import ModelError, OpkilnError
from opkiln.frontends.nnapi.lowering import slots_of
from opkiln.frontends.nnapi.operands import PER_CHANNEL
from opkiln.frontends.nnapi.registry import OPERATIONS, DeclaredOperands
from opkiln.frontends.nnapi.syntax import NnapiOperand, NnapiOperation, NnapiSubgraph


def checked_subgraph(
    operands: Sequence[NnapiOperand],
    operations: Sequence[NnapiOperation],
    inputs: Sequence[NnapiOperand],
    outputs: Sequence[NnapiOperand],
) -> NnapiSubgraph:
    for operand in operands:
        if operand.type in PER_CHANNEL and not operand.channel_scales:
            raise ModelError(f"{operand} has no channel scales; call set_operand_channel_quant")
    _check_interface(inputs, outputs)
    writers = _writers(operations, set(inputs))
    variables = {*inputs, *writers}
    for operation in operations:
        try:
            _check_operation(operation, variables)
        except OpkilnError as error:
            raise error.at(str(operation)) from None
    for position, operand in enumerate(outputs):
        if operand not in writers:
            raise ModelError(f"no operation writes the model's output {position} ({operand})")
    return NnapiSubgraph(
        tuple(operands), _in_running_order(operations, writers), tuple(inputs), tuple(outputs)
    )


def _check_interface(inputs: Sequence[NnapiOperand], outputs: Sequence[NnapiOperand]) -> None:
    if not outputs:
        raise ModelError("the model has no outputs; call identify_inputs_and_outputs")
    roles: dict[NnapiOperand, str] = {}
    for side, listed in (("input", inputs), ("output", outputs)):
        for position, operand in enumerate(listed):
            role = f"the model's {side} {position}"
            if operand in roles:
                raise ModelError(f"{operand} is both {roles[operand]} and {role}")
            if operand.type == "SUBGRAPH":
                raise ModelError(f"{operand} is a SUBGRAPH, so it cannot be {role}")
            if operand.is_set:
                raise ModelError(f"{operand} has its value set, so it cannot be {role}")
            roles[operand] = role


def _writers(
    operations: Sequence[NnapiOperation], inputs: set[NnapiOperand]
) -> dict[NnapiOperand, NnapiOperation]:
    writers: dict[NnapiOperand, NnapiOperation] = {}
    for operation in operations:
        for position, operand in enumerate(operation.outputs):
            if operand in writers:
                conflict = f"is also written by {writers[operand]}"
            elif operand in inputs:
                conflict = "is an input of the model, so it cannot be written"
            elif operand.is_set:
                conflict = "has its value set, so it cannot be written"
            else:
                writers[operand] = operation
                continue
            raise ModelError(f"output {position} ({operand}) {conflict}").at(str(operation))
    return writers


def _check_operation(operation: NnapiOperation, variables: set[NnapiOperand]) -> None:
    for position, operand in enumerate(operation.inputs):
        if not (operand.is_set or operand in variables):
            raise ModelError(
                f"input {position} ({operand}) has no value: "
                "it is not set, not an input of the model, and not written by any operation"
            )
    # An unknown operation is reported by the session, together with all others.
    if definition := OPERATIONS.get(operation.type):
        slots = slots_of(operation)
        if definition.check:
            definition.check(DeclaredOperands(slots))


def _in_running_order(
    operations: Sequence[NnapiOperation], writers: dict[NnapiOperand, NnapiOperation]
) -> tuple[NnapiOperation, ...]:
    needs = {each: [writers[operand] for operand in each.inputs if operand in writers] for each in operations}
    try:
        return tuple(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        first, second = cycle[:2]
        link = next(operand for operand in second.inputs if operand in first.outputs)
        path = " -> ".join(map(str, cycle))
        raise ModelError(f"{link} depends on itself, through the cycle {path}") from None
