"""IF and WHILE. The session holds loops to the model's time limit."""

from collections.abc import Sequence
from functools import partial

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.nnapi.lowering import lower_outputs
from opkiln.frontends.nnapi.operands import BOOL
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.frontends.nnapi.signatures import OperandSlot
from opkiln.frontends.nnapi.syntax import NnapiOperand, NnapiSubgraph
from opkiln.graph import Value
from opkiln.ops.checks import require_shape


def _subgraph(operands: DeclaredOperands, key: str) -> NnapiSubgraph:
    if (graph := operands.operand(key).subgraph) is None:
        raise operands.error(key, "must be set to a model")
    return graph


def _check_agreement(slots: Sequence[OperandSlot], inner: Sequence[NnapiOperand], what: str) -> None:
    """The operation's operands must match a subgraph's inputs or outputs in type, quantization and shape."""
    if len(slots) != len(inner):
        raise ModelError(f"{what}s number {len(inner)}; expected {len(slots)}")
    for position, (slot, other) in enumerate(zip(slots, inner, strict=True)):
        mine = slot.operand
        if mine.quantized_type != other.quantized_type or not mine.admits(other.shape):
            raise ModelError(
                f"{slot} is a {mine.description}, but {what} {position} is a {other.description}"
            )


def _check_if(operands: DeclaredOperands) -> None:
    if not operands.operand("condition").admits((1,)):
        raise operands.error("condition", "must have shape [1]")
    for key in ("then", "otherwise"):
        graph = _subgraph(operands, key)
        _check_agreement(operands.named("arguments"), graph.inputs, f"the {key} branch's input")
        _check_agreement(operands.outputs, graph.outputs, f"the {key} branch's output")


@operation(
    "IF", "condition:bools then:subgraph otherwise:subgraph *arguments:any? -> *outputs:any", check=_check_if
)
def if_(call: NnapiCall) -> list[Value]:
    condition = call["condition"].stored
    require_shape(condition, (1,), call.label("condition"))
    arguments = [argument.stored for argument in call.each("arguments")]
    then, otherwise = (partial(lower_outputs, _subgraph(call, key)) for key in ("then", "otherwise"))
    return ops.branch(condition, then, otherwise, arguments)


def _check_while(operands: DeclaredOperands) -> None:
    condition, body = _subgraph(operands, "condition"), _subgraph(operands, "body")
    values = operands.named("values")
    _check_agreement(values, condition.inputs, "the condition's input")
    _check_agreement(values, body.inputs, "the body's input")
    _check_agreement(values[: len(body.outputs)], body.outputs, "the body's output")
    _check_agreement(operands.outputs, body.outputs[: len(operands.outputs)], "the body's output")
    flag, *others = condition.outputs
    if others or flag.type not in BOOL or not flag.admits((1,)):
        raise operands.error("condition", f"must have one output, a {BOOL[0]} of shape [1]")


@operation("WHILE", "condition:subgraph body:subgraph *values:any -> *outputs:any", check=_check_while)
def while_(call: NnapiCall) -> list[Value]:
    """The body's results replace the leading values. The others stay as they are."""
    condition, body = _subgraph(call, "condition"), _subgraph(call, "body")
    values, count = [value.stored for value in call.each("values")], len(body.outputs)

    def iteration(
        _: Value, carried: list[Value], fixed: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        updated = lower_outputs(body, [*carried, *fixed])
        return lower_outputs(condition, [*updated, *fixed])[0], updated, []

    go_on = lower_outputs(condition, values)[0]
    final, _ = ops.loop(iteration, values[:count], values[count:], condition=go_on, empty_results=[])
    return final
