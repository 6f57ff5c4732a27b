"""What `ai-edge-quantizer` writes. `quantized/make.py` made the files."""

from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers

import opkiln
from harness import BACKENDS
from opkiln.frontends.tflite.reader import parse
from opkiln.peers import relative_l2
from tflite_files import Spec, check, check_operator, fed, ints, litert_runner, serialize, single

TOKENS = ints(3, 0, 7, 5)
ROTATION = "CUSTOM:aeq.hadamard_rotation"


def quantized(name):
    return (Path(__file__).with_name("quantized") / f"{name}.tflite").read_bytes()


def feeds_for(name):
    if name.startswith("language"):
        return {"t0": TOKENS}
    graph = parse(quantized(name)).subgraphs[0]
    image = graph.tensors[graph.inputs[0]]
    real = np.random.default_rng(1).uniform(-1.5, 1.5, image.shape)
    if image.encoding.is_quantized:
        real = real / image.encoding.scale + image.encoding.zero_point
    return {image.name: real.astype(image.dtype)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("vision_dynamic_wi8", 2e-6),
        ("vision_weight_only_wi4", 2e-6),
        ("language_weight_only_wi8", 2e-6),
        ("language_dynamic_wi2", 2e-6),
        ("language_dynamic_wi4_blocks", 2e-6),
        # Rotating a 4-bit embedding and back puts activations midway between two int8 steps, and the last
        # bit of a sum decides. LiteRT's own kernel sets are 1e-2 apart on these.
        ("language_dynamic_wi4_hadamard", 1.5e-2),
        ("language_dynamic_wi4_hadamard_custom", 1.5e-2),
    ],
)
def test_float_results_agree_with_litert(name, limit, backend):
    model, feeds = quantized(name), feeds_for(name)
    ours = opkiln.InferenceSession(model, backend=backend).run(None, feeds)
    assert relative_l2(ours, litert_runner(model)(feeds)) <= limit


@pytest.mark.parametrize(("name", "steps"), [("vision_static_wi8_ai8", 1), ("vision_static_wi8_ai16", 3)])
def test_integer_results_agree_with_litert(name, steps):
    check(quantized(name), feeds_for(name), steps=steps)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_matmul_with_a_scale_for_each_column_follows_the_float_model(backend):
    """LiteRT is no judge here: it takes such weights for zeros."""
    model, feeds = quantized("language_static_wi8_ai8"), {"t0": TOKENS}
    (stored,) = opkiln.InferenceSession(model, backend=backend).run(None, feeds)
    graph = parse(model).subgraphs[0]
    encoding = graph.tensors[graph.outputs[0]].encoding
    real = (stored.astype(np.float32) - encoding.zero_point) * encoding.scale
    assert relative_l2([real], litert_runner(quantized("language_float"))(feeds)) <= 0.02


def rotation_options(size):
    return flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})


@pytest.mark.parametrize(("size", "length"), [(1, 3), (2, 6), (64, 64), (512, 1024), (8192, 8192)])
def test_a_hadamard_rotation(size, length):
    x = np.random.default_rng(0).standard_normal((2, 3, length)).astype(np.float32)
    result = Spec(fields={"shape": list(x.shape)})
    check_operator(ROTATION, [fed(x)], [result], custom=rotation_options(size))


@pytest.mark.parametrize(("size", "message"), [(6, "power of 2"), (8, "do not divide")])
def test_a_hadamard_size_must_fit(size, message):
    graph = single(ROTATION, [fed(np.ones((2, 12), np.float32))], custom=rotation_options(size))
    with pytest.raises(opkiln.OpkilnError, match=message):
        opkiln.InferenceSession(serialize(graph)).run(None, graph.feeds)
