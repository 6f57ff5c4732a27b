"""Calls of subgraphs, and resource variables."""

from collections.abc import Sequence

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import Node, Scope, Variables
from opkiln.frontends.tflite.state import name_of, resource_key
from opkiln.frontends.tflite.syntax import ModelFile
from opkiln.graph import Value, dtypes
from opkiln.graph.builder import Lowering


def _writes_state(file: ModelFile, *subgraphs: int) -> bool:
    return any(operation.name == "ASSIGN_VARIABLE" for operation in file.operations(*subgraphs)) or any(
        tensor.is_variable
        for number in file.reachable(*subgraphs)
        for tensor in file.subgraphs[number].tensors
    )


def _call(node: Node, subgraph: int, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """From the subgraph's inputs followed by the state: its outputs, and the state that it leaves."""
    count = len(values) - len(node.variables)
    variables: Variables = dict(zip(node.variables, values[count:], strict=True))
    outputs = Scope(node.scope.file, subgraph, variables).run(values[:count])
    return outputs, [variables[key] for key in node.variables]


@operator("IF")
def if_else(
    condition: Value, *inputs: Value, node: Node, then_subgraph_index: int, else_subgraph_index: int
) -> list[Value]:
    file, count = node.scope.file, len(node.results)
    writes = _writes_state(file, then_subgraph_index, else_subgraph_index)

    def side(subgraph: int) -> Lowering:
        if len(file.subgraphs[subgraph].outputs) != count:
            raise ModelError(f"subgraph {subgraph} must have {count} outputs")

        def lower(values: list[Value]) -> list[Value]:
            outputs, state = _call(node, subgraph, values)
            return outputs + state if writes else outputs

        return lower

    captured = [*inputs, *node.variables.values()]
    results = ops.branch(condition, side(then_subgraph_index), side(else_subgraph_index), captured)
    node.variables.update(zip(list(node.variables), results[count:], strict=writes))
    return results[:count]


@operator("WHILE")
def while_loop(*inputs: Value, node: Node, cond_subgraph_index: int, body_subgraph_index: int) -> list[Value]:
    file, count = node.scope.file, len(inputs)
    body = file.subgraphs[body_subgraph_index]
    if not len(body.inputs) == len(body.outputs) == count:
        raise ModelError(f"the body must take and return the loop's {count} values")
    start = [*inputs, *node.variables.values()]
    # What the body only hands on, such as weights and resources, stays a constant if it is one.
    changing = [place for place in range(count) if body.inputs[place] != body.outputs[place]]
    if _writes_state(file, cond_subgraph_index, body_subgraph_index):
        changing += range(count, len(start))
    fixed = [place for place in range(len(start)) if place not in changing]

    def merged(carried: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
        by_place = dict(zip(changing + fixed, [*carried, *captured], strict=True))
        return [by_place[place] for place in range(len(start))]

    def test(values: list[Value]) -> tuple[Value, list[Value]]:
        """Whether to go on, and the values to carry on with."""
        flags, state = _call(node, cond_subgraph_index, values)
        if len(flags) != 1:
            raise ModelError(f"the condition must have one output, not {len(flags)}")
        values = values[:count] + state
        return flags[0], [values[place] for place in changing]

    def one_pass(
        _: Value, carried: list[Value], captured: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        outputs, state = _call(node, body_subgraph_index, merged(carried, captured))
        return *test(outputs + state), []

    go_on, carried = test(start)
    captured = [start[place] for place in fixed]
    final = merged(ops.loop(one_pass, carried, captured, condition=go_on, empty_results=[])[0], captured)
    node.variables.update(zip(list(node.variables), final[count:], strict=True))
    return final[:count]


@operator("STABLEHLO_COMPOSITE")
def composite(*inputs: Value, node: Node, decomposition_subgraph_index: int) -> list[Value]:
    return Scope(node.scope.file, decomposition_subgraph_index, node.variables).run(inputs)


@operator("CALL_ONCE")
def call_once() -> list[Value]:
    """What its subgraph does is in the model's first state already."""
    return []


@operator("VAR_HANDLE")
def var_handle(*, node: Node) -> Value:
    return ops.constant(resource_key(node.operation))


def _variable_behind(handle: Value, node: Node) -> str:
    if (key := name_of(handle)) not in node.variables:
        raise ModelError(f"the resource {key!r} is not a variable")
    return key


@operator("READ_VARIABLE")
def read_variable(handle: Value, *, node: Node) -> Value:
    value = node.variables[_variable_behind(handle, node)]
    if value.dtype == dtypes.opaque:
        raise ModelError("the variable is read before anything is assigned to it")
    return value


@operator("ASSIGN_VARIABLE")
def assign_variable(handle: Value, value: Value, *, node: Node) -> list[Value]:
    node.variables[_variable_behind(handle, node)] = value
    return []
