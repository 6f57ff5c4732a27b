"""Tensors and operators described in LiteRT's dicts."""

from typing import Any

import numpy as np

from opkiln.frontends.tflite.syntax import OMITTED, TensorInfo, TfliteSubgraph

Details = dict[str, Any]


def tensor_details(info: TensorInfo, index: int, shape: tuple[int, ...]) -> Details:
    encoding = info.encoding
    return {
        "name": info.name,
        "index": int(index),
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(info.shape_signature if -1 in info.shape_signature else shape, np.int32),
        "dtype": _scalar_type(info),
        "quantization": (encoding.scale, encoding.zero_point) if len(encoding.scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(encoding.scales, np.float32),
            "zero_points": np.resize(encoding.zero_points, len(encoding.scales)).astype(np.int32),
            "quantized_dimension": encoding.axis,
            "block_size": info.blocks.size if info.blocks else 0,
        },
        "sparsity_parameters": {},  # sparse weights are made dense on loading
    }


def operation_details(graph: TfliteSubgraph, index: int) -> Details:
    operation = graph.operations[index]
    return {
        "index": index,
        "op_name": operation.name.removeprefix("CUSTOM:"),
        "inputs": np.array(operation.inputs, np.int32),
        "outputs": np.array(operation.outputs, np.int32),
        "operand_types": [_scalar_type(graph.tensors[i]) for i in operation.inputs if i != OMITTED],
        "result_types": [_scalar_type(graph.tensors[i]) for i in operation.outputs],
    }


def _scalar_type(info: TensorInfo) -> type:
    return np.bytes_ if info.type == "STRING" else info.dtype.type
