"""Branches and loops.

A loop whose values keep their shapes becomes one `Loop` node, which back ends run natively, and a branch in
it whose two sides agree in shape becomes a `Branch` node. Any other loop, or branch on computed data, becomes
a host operator that calls its bodies as programs of their own, each compiled on first use. Shapes and even
ranks may then change from pass to pass.

What is wrong with a model's body or branch is an error only in a call that runs it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.errors import ModelError, OpkilnError
from opkiln.graph import Builder, Dim, Expr, Graph, Region, TensorType, Value, current, dims, dtypes
from opkiln.graph.builder import SMALL, Declared, Lowering, NotStatic, Program
from opkiln.graph.evaluate import evaluate, require_memory
from opkiln.host import control as host_control
from opkiln.ops.arithmetic import Elementwise, Require, cast, unrounded
from opkiln.ops.creation import constant, from_dims, known_dims, known_scalar
from opkiln.ops.hosted import host
from opkiln.ops.indexing import Scatter, Take
from opkiln.ops.specialise import dim_of, int_of
from opkiln.ops.views import View, full, narrow, numbers, relabel, reshape
from opkiln.system import interrupts

FOREVER = (1 << 63) - 1

LoopBody = Callable[[Value, list[Value], list[Value]], tuple[Value | None, list[Value], list[Value]]]
"""(pass number, carried, captured) -> (whether to go on, next carried, this pass's results)."""


@dataclass(frozen=True)
class Loop(Region):
    """At most `trips` passes of `body`, while a condition holds.

    node: (condition, *carried, *free values) -> (passes made, *carried, *stacked results)
    body: (pass number, *carried) -> (condition, *carried, *results)

    Stacked results have `trips` rows, of which only the passes made are defined.
    """

    trips: Dim
    stacked_sizes: tuple[Dim, ...]
    """The dims of all per-pass results, end to end."""

    @property
    def body(self) -> Graph:
        return self.bodies[0]

    @property
    def operand_count(self) -> int:
        return len(self.body.inputs)

    def infer(self, *inputs: Value) -> list[TensorType]:
        count = len(self.body.inputs)
        stacked = [TensorType(x.dtype, (self.trips, *x.shape)) for x in self.body.outputs[count:]]
        return [TensorType(dtypes.int64, ()), *(x.type for x in inputs[1:count]), *stacked]

    def reference(self, bodies: list[Program], go_on: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        count, sizes = len(self.body.inputs), iter(self.stacked_sizes)
        carried = list(inputs[: count - 1])
        stacked = [
            np.zeros(numbers([self.trips, *(next(sizes) for _ in x.shape)]), x.dtype)
            for x in self.body.outputs[count:]
        ]
        passes = 0
        while go_on and passes < dims.example(self.trips):
            interrupts.poll()
            go_on, *results = bodies[0]([np.array(passes), *carried])
            carried = results[: count - 1]
            for rows, row in zip(stacked, results[count - 1 :], strict=True):
                rows[passes, ...] = row
            passes += 1
        return [np.array(passes), *carried, *stacked]


@dataclass(frozen=True)
class Branch(Region):
    """The results of the first body if the condition holds, and otherwise those of the second.

    node: (condition, *free values) -> results
    """

    @property
    def operand_count(self) -> int:
        return 1

    def infer(self, *inputs: Value) -> list[TensorType]:
        return [x.type for x in self.bodies[0].outputs]

    def reference(
        self, bodies: list[Program], condition: np.ndarray, *inputs: np.ndarray
    ) -> list[np.ndarray]:
        then, otherwise = bodies
        return then([]) if condition else otherwise([])


class _BodyBuilder(Builder):
    def symbol(self, example: int, signed: bool = False) -> Expr:
        """A symbol that a body binds would have no value outside it, nor any if no pass is made."""
        raise NotStatic


def branch(condition: Value, then: Lowering, otherwise: Lowering, captured: Sequence[Value]) -> list[Value]:
    """The results of `then(captured)` or of `otherwise(captured)`. Neither may use any other value."""
    condition = _as_condition(condition)
    if isinstance(current(), _BodyBuilder) and not condition.is_constant:
        return _native_branch(condition, then, otherwise, list(captured))
    if _is_cheap(condition):
        # Flags and shapes seldom change between calls, so each outcome gets a plan with no branch in it.
        return (then if int_of(condition) else otherwise)(list(captured))
    bodies = [_program(side, 0, captured) for side in (then, otherwise)]
    return host(host_control.branch, condition, *_varying(captured), label="if", bodies=bodies)


def _native_branch(
    condition: Value, then: Lowering, otherwise: Lowering, captured: list[Value]
) -> list[Value]:
    """Raises `NotStatic` unless both sides can be planned ahead, and agree in their results' types."""
    outer, bodies = current(), list[Graph]()
    for side in (then, otherwise):
        try:
            with _BodyBuilder(parent=outer) as inner:
                results = side(captured)
                if bodies:
                    results = _with_types_of(bodies[0].outputs, results)
            bodies.append(inner.finish(results))
            _check_ahead(bodies[-1])
        except OpkilnError:
            raise NotStatic from None  # no call may ever take this side
    op = Branch(tuple(bodies))
    return list(outer.node(op, *op.inputs_for([condition])).outputs)


def _with_types_of(models: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """The values with their dims spelled as the models' are. Raises `NotStatic` unless the types agree."""
    simplify = current().guards.simplify

    def settled(x: Value) -> TensorType:
        return TensorType(x.dtype, tuple(map(simplify, x.shape)))

    if list(map(settled, values)) != list(map(settled, models)) or not all(map(_is_numeric, values)):
        raise NotStatic
    return [relabel(x, model.shape) for x, model in zip(values, models, strict=True)]


def _is_numeric(x: Value) -> bool:
    return x.dtype not in (dtypes.opaque, dtypes.string)


def loop(
    body: LoopBody,
    carried: Sequence[Value],
    captured: Sequence[Value] = (),
    trips: Value | Dim | None = None,
    condition: Value | None = None,
    empty_results: Sequence[np.ndarray] | None = None,
) -> tuple[list[Value], list[Value]]:
    """The final carried values, and the per-pass results stacked on a new first axis.

    The loop ends after `trips` passes, or when `condition`, and then the one that `body` returns, is
    false. `body` may use no value that it is not given.

    A body that comes from a model needs `empty_results`. They stand for the stacked results where no pass
    is made and the body cannot be lowered. Without them, that is an error.
    """
    go_on = constant(True) if condition is None else _as_condition(condition)
    if isinstance(trips, Value):
        trips = dim_of(trips)
    limit = FOREVER if trips is None else dims.maximum(trips, 0)
    carried, captured = list(carried), list(captured)
    try:
        return _native_loop(body, carried, captured, limit, go_on)
    except NotStatic:
        pass
    except OpkilnError:
        if empty_results is None or (current().guards.less(0, limit) and int_of(go_on)):
            raise
        if empty_results:
            _fix_sizes([*carried, *captured])
        return carried, [constant(rows) for rows in empty_results]
    no_rows = _results_of_no_pass(body, carried, captured, empty_results) if empty_results else []
    return _host_loop(body, carried, captured, limit, go_on, no_rows)


def _native_loop(
    body: LoopBody, carried: list[Value], captured: list[Value], trips: Dim, go_on: Value
) -> tuple[list[Value], list[Value]]:
    outer = current()
    with _BodyBuilder(parent=outer) as inner:
        number = inner.parameter(TensorType(dtypes.int64, ()))
        parameters = [inner.parameter(x.type) for x in carried]
        again, updated, results = body(number, parameters, captured)
        again = constant(True) if again is None else _as_condition(again)
        _require_count(updated, carried)
        updated = _with_types_of(carried, updated)
        if not all(map(_is_numeric, results)):
            raise NotStatic
    if outer.guards.equal(trips, 0):  # no back end need make room for the body
        return carried, [full((0, *x.shape), 0, x.dtype) for x in results]
    ends_early = not (known_scalar(go_on) and known_scalar(again))
    if results and ends_early and not outer.guards.at_most(trips, SMALL):
        raise NotStatic  # room for every allowed pass could be far more than is needed
    graph = inner.finish([again, *updated, *results])
    _check_ahead(graph)
    op = Loop((graph,), trips, tuple(dim for x in results for dim in x.shape))
    passes, *outputs = outer.node(op, *op.inputs_for([go_on, *carried])).outputs
    stacked = outputs[len(carried) :]
    if stacked and ends_early:
        made = dim_of(passes, signed=False)
        stacked = [narrow(rows, 0, 0, made) for rows in stacked]
    return outputs[: len(carried)], stacked


def _check_ahead(body: Graph) -> None:
    """Raises now what a back end would, even if the body never runs, as it finds room and folds constants."""
    known: dict[Value, Any] = {}
    for node in body.nodes:
        if isinstance(node.op, View):
            continue
        with current().lowering(node.source or ""):
            for type in node.types:
                require_memory(type, dims.example)
        if node.is_constant:
            may_divide_by_zero = isinstance(node.op, Elementwise) and dtypes.is_integer(node.output.dtype)
            if may_divide_by_zero or isinstance(node.op, Take | Scatter | Require):
                known[node.output] = evaluate(node.output, known.get)


def _results_of_no_pass(
    body: LoopBody, carried: list[Value], captured: list[Value], fallback: Sequence[np.ndarray]
) -> list[TensorType]:
    """No rows, each of the type that the first pass would give it."""
    try:
        with _BodyBuilder(parent=current()):
            _, _, results = body(constant(0, dtypes.int64), carried, captured)
        return [TensorType(x.dtype, (0, *x.shape)) for x in results]
    except NotStatic:
        pass
    except OpkilnError:
        _fix_sizes([*carried, *captured])
    return [TensorType(rows.dtype, rows.shape) for rows in fallback]


def _fix_sizes(values: Sequence[Value]) -> None:
    """Keep the plan from calls with other sizes, for which a body that failed here might not.

    Such calls would otherwise get results whose shapes depend on which plan was made first.
    """
    for x in values:
        elements = known_dims(x)
        for dim in [*x.shape, *([] if elements is None else elements.flat)]:
            current().guards.fix(dim)


def _host_loop(
    body: LoopBody,
    carried: list[Value],
    captured: list[Value],
    trips: Dim,
    go_on: Value,
    no_rows: list[TensorType],
) -> tuple[list[Value], list[Value]]:
    count = len(carried)

    def lower(inputs: list[Value]) -> list[Value]:
        number, state, outer_values = inputs[0], inputs[1 : 1 + count], inputs[1 + count :]
        again, updated, results = body(number, state, outer_values)
        _require_count(updated, state)
        return [constant(True) if again is None else _as_condition(again), *updated, *results]

    empty_sizes = from_dims([dim for _, shape in no_rows for dim in shape])
    outputs = host(
        host_control.loop,
        from_dims(trips),
        go_on,
        empty_sizes,
        *carried,
        *_varying(captured),
        bodies=[_program(lower, 1 + count, captured)],
        carried_count=count,
        stacked_kinds=[(dtype, len(shape)) for dtype, shape in no_rows],
    )
    return outputs[:count], outputs[count:]


def _program(lower: Lowering, leading: int, captured: Sequence[Value]) -> Program:
    """A program on `leading` arguments and the captured non-constants. `lower` gets the constants too."""
    stored = [evaluate(unrounded(x)) if x.is_constant else None for x in captured]
    types = [x.dtype for x in captured]
    builder = current()
    sources = builder.sources

    def lower_all(inputs: list[Value]) -> list[Value]:
        current().sources = sources
        varying = iter(inputs[leading:])
        outer_values = [next(varying) if array is None else constant(array) for array in stored]
        return lower([*inputs[:leading], *map(cast, outer_values, types)])

    declared: list[Declared] = [None] * leading
    declared += [[dim if isinstance(dim, int) else None for dim in x.shape] for x in _varying(captured)]
    assert builder.specialise is not None, "control flow on data needs a session"
    return builder.specialise(lower_all, declared)


def _varying(values: Sequence[Value]) -> list[Value]:
    """A 16-bit value that is kept in float32 is passed as that, and the body casts it again."""
    return [unrounded(x) for x in values if not x.is_constant]


def _as_condition(x: Value) -> Value:
    if x.dtype != dtypes.bool_:
        raise ModelError(f"a condition must be bool, not {dtypes.name(x.dtype)}")
    return reshape(x, ())


def _require_count(updated: Sequence[Value], carried: Sequence[Value]) -> None:
    if len(updated) != len(carried):
        raise ModelError(f"the loop carries {len(carried)} values, but its body returns {len(updated)}")


def _is_cheap(value: Value) -> bool:
    """Whether the value comes from a few small tensors, so that finding a guess wrong costs little.

    A wrong guess runs the call again, so no host operator may come first: it could draw random numbers.
    """
    seen, pending = set(), [value]
    while pending:
        x = pending.pop()
        if x not in seen and not x.is_constant:
            seen.add(x)
            if len(seen) > 32 or (x.op and not x.op.foldable) or dims.typical(x.size) > SMALL:
                return False
            pending += x.inputs
    return True
