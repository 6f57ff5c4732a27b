"""Small questions that patterns ask about values."""

from opkiln import ops
from opkiln.graph import Value, current


def operands_of(value: Value | None, function: str) -> tuple[Value, ...]:
    """The operands if `value` is the result of that elementwise function, and otherwise none."""
    return value.inputs if value is not None and value.op == ops.Elementwise(function) else ()


def with_number(value: Value | None, function: str) -> tuple[Value, float] | tuple[None, None]:
    """For `x <function> number` (either way round, if the function commutes): x and the number."""
    operands = operands_of(value, function)
    if value is None or not operands:
        return None, None
    orders = [operands, operands[::-1]] if function in ("add", "mul", "max", "min") else [operands]
    for x, other in orders:
        number = ops.known_scalar(other)
        if number is not None and x.shape == value.shape:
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
    """Reads `value = views(op(x, *parameters))` as `op(views(x), *parameters)`, and returns those operands.

    None if `op` is not of this `kind`, or the parameters cannot be moved through the views.
    """
    source, views = peel_views(value)
    if not isinstance(source.op, kind) or source.inputs[0].shape != source.shape:
        return None
    operands = list(source.inputs)
    for view in views:
        operands = _viewed_operands(operands, view)
        if not operands:
            return None
    return operands


def _viewed_operands(operands: list[Value], view: Value) -> list[Value]:
    """Empty if the parameters, such as scales, cannot follow the view."""
    op = view.op
    x, *parameters = operands
    assert op is not None
    if all(parameter.size == 1 for parameter in parameters):
        return [current().apply(op, x), *(ops.relabel(parameter, ()) for parameter in parameters)]
    if isinstance(op, ops.Transpose):
        return [ops.transpose(operand, op.perm) if operand.rank else operand for operand in operands]
    if isinstance(op, ops.Reshape) and view.shape[-1:] == x.shape[-1:] and all(map(is_row, parameters)):
        return [ops.relabel(x, view.shape), *(ops.along(row, -1, view.rank) for row in parameters)]
    return []


def spread_operands(x: Value, kind: type[ops.Pointwise]) -> list[Value] | None:
    """Like `behind_views`, but every operand is first broadcast to the full shape, so any views will do."""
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
