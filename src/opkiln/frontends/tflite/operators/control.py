"""Calls of subgraphs, and resource variables."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext, TfliteScope, Variables
from opkiln.frontends.tflite.state import name_of, resource_key
from opkiln.frontends.tflite.syntax import ModelFile
from opkiln.graph import Value, dtypes
from opkiln.graph.builder import Lowering


def _writes_state(file: ModelFile, *subgraphs: int) -> bool:
    if any(operation.name == "ASSIGN_VARIABLE" for operation in file.operations(*subgraphs)):
        return True
    graphs = [file.subgraphs[number] for number in file.reachable(*subgraphs)]
    return any(tensor.is_variable for graph in graphs for tensor in graph.tensors)


def _call(
    context: OperationContext, subgraph: int, values: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """From the subgraph's inputs followed by the state: its outputs, and the state that it leaves."""
    count = len(values) - len(context.variables)
    variables: Variables = dict(zip(context.variables, values[count:], strict=True))
    outputs = TfliteScope(context.scope.file, subgraph, variables).run(values[:count])
    return outputs, [variables[key] for key in context.variables]


@operator("IF")
def if_else(
    condition: Value,
    *inputs: Value,
    context: OperationContext,
    then_subgraph_index: int,
    else_subgraph_index: int,
) -> list[Value]:
    file, count = context.scope.file, len(context.results)
    writes = _writes_state(file, then_subgraph_index, else_subgraph_index)

    def side(subgraph: int) -> Lowering:
        if len(file.subgraphs[subgraph].outputs) != count:
            raise ModelError(f"subgraph {subgraph} must have {count} outputs")

        def lower(values: list[Value]) -> list[Value]:
            outputs, state = _call(context, subgraph, values)
            return outputs + state if writes else outputs

        return lower

    captured = [*inputs, *context.variables.values()]
    results = ops.branch(condition, side(then_subgraph_index), side(else_subgraph_index), captured)
    if writes:
        context.variables.update(zip(list(context.variables), results[count:], strict=True))
    return results[:count]


@operator("WHILE")
def while_loop(
    *inputs: Value, context: OperationContext, cond_subgraph_index: int, body_subgraph_index: int
) -> list[Value]:
    file, count = context.scope.file, len(inputs)
    body = file.subgraphs[body_subgraph_index]
    if not len(body.inputs) == len(body.outputs) == count:
        raise ModelError(f"the body must take and return the loop's {count} values")
    start = [*inputs, *context.variables.values()]
    # Values that the body returns unchanged, such as weights, are captured. Constants then stay constant.
    changing = [place for place in range(count) if body.inputs[place] != body.outputs[place]]
    if _writes_state(file, cond_subgraph_index, body_subgraph_index):
        changing += range(count, len(start))
    fixed = [place for place in range(len(start)) if place not in changing]

    def merged(carried: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
        by_place = dict(zip(changing + fixed, [*carried, *captured], strict=True))
        return [by_place[place] for place in range(len(start))]

    def test(values: list[Value]) -> tuple[Value, list[Value]]:
        """Whether to go on, and the values to carry on with."""
        flags, state = _call(context, cond_subgraph_index, values)
        if len(flags) != 1:
            raise ModelError(f"the condition must have one output, not {len(flags)}")
        values = values[:count] + state
        return flags[0], [values[place] for place in changing]

    def iteration(
        _: Value, carried: list[Value], captured: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        outputs, state = _call(context, body_subgraph_index, merged(carried, captured))
        again, next_carried = test(outputs + state)
        return again, next_carried, []

    go_on, carried = test(start)
    captured = [start[place] for place in fixed]
    carried, _ = ops.loop(iteration, carried, captured, condition=go_on, empty_results=[])
    final = merged(carried, captured)
    context.variables.update(zip(list(context.variables), final[count:], strict=True))
    return final[:count]


@operator("STABLEHLO_COMPOSITE")
def composite(*inputs: Value, context: OperationContext, decomposition_subgraph_index: int) -> list[Value]:
    return TfliteScope(context.scope.file, decomposition_subgraph_index, context.variables).run(inputs)


@operator("CALL_ONCE")
def call_once() -> list[Value]:
    """Its subgraph has run already, in `state.initial_state`."""
    return []


@operator("VAR_HANDLE")
def var_handle(*, context: OperationContext) -> Value:
    return ops.constant(resource_key(context.operation))


def _variable_behind(handle: Value, context: OperationContext) -> str:
    if (key := name_of(handle)) not in context.variables:
        raise ModelError(f"the resource {key!r} is not a variable")
    return key


@operator("READ_VARIABLE")
def read_variable(handle: Value, *, context: OperationContext) -> Value:
    value = context.variables[_variable_behind(handle, context)]
    if value.dtype == dtypes.opaque:
        raise ModelError("the variable is read before anything is assigned to it")
    return value


@operator("ASSIGN_VARIABLE")
def assign_variable(handle: Value, value: Value, *, context: OperationContext) -> list[Value]:
    context.variables[_variable_behind(handle, context)] = value
    return []
