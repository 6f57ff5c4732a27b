"""Small questions that patterns ask about values."""

from opkiln import ops
from opkiln.graph import Value, current


def operands_of(value: Value | None, function: str) -> tuple[Value, ...]:
    """The operands if `value` is the result of that elementwise function, and otherwise none."""
    return value.inputs if value is not None and value.op == ops.Elementwise(function) else ()


def with_number(value: Value | None, function: str) -> tuple[Value, float] | tuple[None, None]:
    """For `x <function> number` (either way round, if the function commutes): x and the number."""
    operands = operands_of(value, function)
    for x, other in (
        (operands, operands[::-1] if function in ("add", "mul") else operands) if operands else ()
    ):
        if (number := ops.known_scalar(other)) is not None and value is not None and x.shape == value.shape:
            return x, number
    return None, None


def is_row(x: Value) -> bool:
    """Whether `x` varies along its last axis at most."""
    return all(dim == 1 for dim in x.shape[:-1])


def behind_views(value: Value, kind: type[ops.Pointwise]) -> list[Value] | None:
    """If `value` is a view of a `kind` node's result: operands for which that node would give `value`."""
    op = value.op
    if isinstance(op, kind):
        return list(value.inputs) if value.inputs[0].shape == value.shape else None
    if not isinstance(op, ops.View) or not (operands := behind_views(value.inputs[0], kind)):
        return None
    x, *parameters = operands
    if all(parameter.size == 1 for parameter in parameters):
        return [current().apply(op, x), *(ops.relabel(parameter, ()) for parameter in parameters)]
    if isinstance(op, ops.Transpose):
        return [ops.transpose(operand, op.perm) if operand.rank else operand for operand in operands]
    if isinstance(op, ops.Reshape) and value.shape[-1:] == x.shape[-1:] and all(map(is_row, parameters)):
        return [
            ops.relabel(x, value.shape),
            *(ops.along(parameter, -1, value.rank) for parameter in parameters),
        ]
    return None


def spread_operands(x: Value, kind: type[ops.Pointwise]) -> list[Value] | None:
    """If `x` is a view of a `kind` node's result: each operand, as it applies to every element of `x`."""
    if isinstance(x.op, kind):
        return [ops.stretch(operand, x.shape) for operand in x.inputs]
    if isinstance(x.op, ops.View) and (operands := spread_operands(x.inputs[0], kind)):
        return [current().apply(x.op, operand) for operand in operands]
    return None
