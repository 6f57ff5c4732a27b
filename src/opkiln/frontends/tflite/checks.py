"""The rules of a TFLite file that go beyond any one table: indices, order and calls."""

import graphlib
import math
from collections.abc import Iterable

from opkiln.errors import ModelError
from opkiln.frontends.tflite.syntax import OMITTED, ModelFile, TensorInfo, TfliteSubgraph

MAX_IMPLIED_ELEMENTS = 1 << 28
"""The largest tensor that a file may make us fill in without storing it: a variable, or sparse weights."""
MAX_NESTING = 32


def check_file(file: ModelFile) -> None:
    if not file.subgraphs:
        raise ModelError("the model has no subgraph")
    for number, graph in enumerate(file.subgraphs):
        _check_subgraph(graph, f"subgraph {number}")
    for key, signature in file.signatures.items():
        where = f"signature {key!r}"
        _check_indices([signature.subgraph], len(file.subgraphs), "subgraph", where)
        tensors = [*signature.inputs.values(), *signature.outputs.values()]
        _check_indices(tensors, len(file.subgraphs[signature.subgraph].tensors), "tensor", where)
    _check_calls(file)


def _check_indices(indices: Iterable[int], count: int, what: str, where: str) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise ModelError(f"{where} refers to {what} {index}, but there are {count}")


def _check_subgraph(graph: TfliteSubgraph, where: str) -> None:
    count = len(graph.tensors)
    _check_indices(graph.inputs + graph.outputs, count, "tensor", where)
    for number, operation in enumerate(graph.operations):
        given = [index for index in operation.inputs if index != OMITTED]
        used = (*given, *operation.outputs, *operation.intermediates)
        _check_indices(used, count, "tensor", f"operator {number} ({operation.name}) of {where}")
    for tensor in graph.tensors:
        if tensor.is_variable and math.prod(tensor.shape) > MAX_IMPLIED_ELEMENTS:
            raise ModelError(f"the variable {tensor.name!r} of shape {list(tensor.shape)} is too large")
        if tensor.blocks:
            _check_blocks(tensor, graph)


def _check_blocks(tensor: TensorInfo, graph: TfliteSubgraph) -> None:
    blocks, where = tensor.blocks, f"tensor {tensor.name!r}"
    assert blocks
    if tensor.data is None or not tensor.shape or blocks.size < 1 or tensor.shape[-1] % blocks.size:
        raise ModelError(f"{where} is not a constant whose rows divide into blocks of {blocks.size}")
    tables = [blocks.scales] if blocks.zero_points == OMITTED else [blocks.scales, blocks.zero_points]
    _check_indices(tables, len(graph.tensors), "tensor", where)
    for index in tables:
        table = graph.tensors[index].data
        if table is None or table.size * blocks.size != tensor.data.size:
            raise ModelError(f"{where} needs a constant scale and zero point for each block")


def _check_calls(file: ModelFile) -> None:
    calls = {
        number: {called for operation in graph.operations for called in operation.subgraphs}
        for number, graph in enumerate(file.subgraphs)
    }
    for number, called in calls.items():
        _check_indices(called, len(calls), "subgraph", f"subgraph {number}")
    depth: dict[int, int] = {}
    try:
        for number in graphlib.TopologicalSorter(calls).static_order():
            depth[number] = 1 + max((depth[called] for called in calls[number]), default=0)
    except graphlib.CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself") from None
    if max(depth.values()) > MAX_NESTING:
        raise ModelError(f"subgraphs nest more than {MAX_NESTING} deep")
