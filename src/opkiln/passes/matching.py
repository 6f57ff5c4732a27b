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


def peel_views(value: Value) -> tuple[Value, list[Value]]:
    """What `value` is a view of, and the views that lead from there to it, in order."""
    views = []
    while isinstance(value.op, ops.View):
        views.append(value)
        (value,) = value.inputs
    return value, views[::-1]


def behind_views(value: Value, kind: type[ops.Pointwise]) -> list[Value] | None:
    """If `value` is a view of a `kind` node's result: operands for which that node would give `value`."""
    source, views = peel_views(value)
    if not isinstance(source.op, kind) or source.inputs[0].shape != source.shape:
        return None
    operands = list(source.inputs)
    for view in views:
        if not (operands := _viewed_operands(operands, view)):
            return None
    return operands


def _viewed_operands(operands: list[Value], view: Value) -> list[Value]:
    """Empty if the parameters, such as scales, cannot follow the view."""
    op, (x, *parameters) = view.op, operands
    assert op is not None
    if all(parameter.size == 1 for parameter in parameters):
        return [current().apply(op, x), *(ops.relabel(parameter, ()) for parameter in parameters)]
    if isinstance(op, ops.Transpose):
        return [ops.transpose(operand, op.perm) if operand.rank else operand for operand in operands]
    if isinstance(op, ops.Reshape) and view.shape[-1:] == x.shape[-1:] and all(map(is_row, parameters)):
        return [ops.relabel(x, view.shape), *(ops.along(row, -1, view.rank) for row in parameters)]
    return []


def spread_operands(x: Value, kind: type[ops.Pointwise]) -> list[Value] | None:
    """If `x` is a view of a `kind` node's result: each operand, as it applies to every element of `x`."""
    source, views = peel_views(x)
    if not isinstance(source.op, kind):
        return None
    return [through_views(ops.stretch(operand, source.shape), views) for operand in source.inputs]


def through_views(x: Value, views: list[Value]) -> Value:
    """`x` with the operations of these views applied to it in turn."""
    for view in views:
        assert view.op is not None
        x = current().apply(view.op, x)
    return x
