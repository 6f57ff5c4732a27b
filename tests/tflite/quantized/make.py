"""Writes the models in this folder: small networks of our own, as `ai-edge-quantizer` quantizes them.

pip install ai-edge-quantizer==0.10.0
PYTHONPATH=tests python tests/tflite/quantized/make.py
"""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_quantizer import quantizer, recipe

from tflite_files import Graph, ints, litert, schema, serialize, table

SAME, RELU = 0, 1
STEP = {"padding": SAME, "strideH": 1, "strideW": 1}


def weights(rng, *shape):
    return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def language(rng):
    """An embedding, and a gated block of a transformer."""
    graph = Graph()
    tokens = graph.input(ints(3, 0, 7, 5))
    (x,) = graph.add("EMBEDDING_LOOKUP", [tokens, weights(rng, 8, 64) * 8])
    (gate,) = graph.add("FULLY_CONNECTED", [x, weights(rng, 32, 64), weights(rng, 32)], FullyConnected={})
    (gate,) = graph.add("GELU", [gate], Gelu={})
    (values,) = graph.add("BATCH_MATMUL", [x, weights(rng, 64, 32)], BatchMatMul={})
    (x,) = graph.add("MUL", [gate, values], Mul={})
    graph.outputs = graph.add("FULLY_CONNECTED", [x, weights(rng, 8, 32), None], FullyConnected={})
    return graph


def vision(rng):
    """Each kind of convolution, and a classifier."""
    graph = Graph()
    x = graph.input(rng.standard_normal((1, 6, 6, 4)).astype(np.float32))
    options = STEP | {"fusedActivationFunction": RELU}
    (x,) = graph.add("CONV_2D", [x, weights(rng, 8, 3, 3, 4), weights(rng, 8)], Conv2D=options)
    options = STEP | {"depthMultiplier": 1}
    inputs = [x, weights(rng, 1, 3, 3, 8) * 3, weights(rng, 8)]
    (mixed,) = graph.add("DEPTHWISE_CONV_2D", inputs, DepthwiseConv2D=options)
    (x,) = graph.add("ADD", [x, mixed], Add={})
    options = {"padding": SAME, "strideH": 2, "strideW": 2}
    inputs = [ints(1, 12, 12, 2), weights(rng, 2, 2, 2, 8), x, weights(rng, 2)]
    (mask,) = graph.add("TRANSPOSE_CONV", inputs, TransposeConv=options)
    (x,) = graph.add("MEAN", [x, ints(1, 2)], Reducer={})
    (x,) = graph.add("FULLY_CONNECTED", [x, weights(rng, 6, 8), weights(rng, 6)], FullyConnected={})
    graph.outputs = [mask, *graph.add("SOFTMAX", [x], Softmax={"beta": 1.0})]
    return graph


def as_converted(graph):
    """With what the quantizer expects of a converter: the shape of every tensor, and a signature."""
    interpreter = litert.Interpreter(
        model_content=serialize(graph),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    for tensor, details in zip(graph.tensors, interpreter.get_tensor_details(), strict=False):
        tensor.shape = details["shape"].tolist()

    def entries(indices):
        return [table("TensorMap", name=f"t{index}", tensorIndex=index) for index in indices]

    model = schema.ModelT.InitFromPackedBuf(serialize(graph))
    signature = {"inputs": entries(graph.inputs), "outputs": entries(graph.outputs)}
    model.signatureDefs = [table("SignatureDef", signatureKey="main", **signature)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def quantize(graph, rules):
    tool = quantizer.Quantizer(as_converted(graph), rules)
    ranges = tool.calibrate({"main": [graph.feeds]}, num_threads=1) if tool.need_calibration else None
    return bytes(tool.quantize(ranges).quantized_model)


MODELS = {
    "vision_static_wi8_ai8": (vision, recipe.static_wi8_ai8()),
    "vision_static_wi8_ai16": (vision, recipe.static_wi8_ai16()),
    "vision_dynamic_wi8": (vision, recipe.dynamic_wi8_afp32()),
    "vision_weight_only_wi4": (vision, recipe.weight_only_wi4_afp32()),
    "language_static_wi8_ai8": (language, recipe.static_wi8_ai8()),
    "language_weight_only_wi8": (language, recipe.weight_only_wi8_afp32()),
    "language_dynamic_wi2": (language, recipe.dynamic_wi2c_afp32()),
    "language_dynamic_wi4_blocks": (language, recipe.dynamic_wi4b32_afp32()),
    "language_dynamic_wi4_hadamard": (language, recipe.dynamic_wi4c_hr_afp32()),
    "language_dynamic_wi4_hadamard_custom": (language, recipe.dynamic_wi4_afp32("HADAMARD_ROTATION")),
}

if __name__ == "__main__":
    Path(__file__).with_name("language_float.tflite").write_bytes(
        as_converted(language(np.random.default_rng(0)))
    )
    for name, (network, rules) in MODELS.items():
        model = quantize(network(np.random.default_rng(0)), rules)
        Path(__file__).with_name(f"{name}.tflite").write_bytes(model)
