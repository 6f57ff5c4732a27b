"""A damaged file either still runs or gets one of our errors."""

import math
from collections import Counter

import numpy as np
import pytest

import opkiln
from opkiln.frontends.tflite import contents
from tflite_files import Spec, fed, ints, schema, serialize, single

from .test_tflite_layers import LAYERS, SCALES, noise, sparse_weights, weights_of
from .test_tflite_models import accumulate, counted_loop, handle, initialiser, running_total
from .test_tflite_operators import EXACT, QUANTIZED
from .test_tflite_quantizer import quantized

EXTREMES = [0, 1, 2, 3, 5, 64, -1, -2, 1 << 16, (1 << 31) - 1, -(1 << 31)]
MAX_INPUT = 1 << 16


def layer(name):
    x, weights, axis, options = LAYERS[name]
    x, weights = fed(noise(x, np.int8), 0.5), Spec(weights_of(weights), SCALES, axis=axis)
    inputs = (
        [ints(2, 6, 8, 6), weights, x] if name == "TRANSPOSE_CONV" else [x, weights, noise((6,), np.int32)]
    )
    return single(name, inputs, [Spec(np.int8, 0.5)], **options)


@pytest.fixture(scope="module")
def originals():
    return intact_models()


def intact_models():
    graphs = [single(*case.values[:3], **case.values[3]) for case in EXACT + QUANTIZED]
    pool = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
    heavy = [
        *map(serialize, map(layer, LAYERS)),
        serialize(single("AVERAGE_POOL_2D", [fed(noise((1, 5, 5, 2)))], Pool2D=pool)),
        serialize(single("DENSIFY", [sparse_weights()])),
        running_total(),
        quantized("language_dynamic_wi4_blocks"),
        quantized("language_dynamic_wi4_hadamard_custom"),
        counted_loop(lambda graph, x: accumulate(graph, handle(graph), x), initialiser()),
    ]
    return [*map(serialize, graphs), *heavy * 8]


def mutant(originals, seed):
    rng = np.random.default_rng(seed)
    data = bytearray(originals[rng.integers(len(originals))])
    for _ in range(rng.integers(1, 3)):
        place = rng.integers(len(data))
        if rng.random() < 0.5:
            data[place] ^= 1 << rng.integers(8)
        else:
            data[place & ~3 : (place & ~3) + 4] = np.int32(rng.choice(EXTREMES)).tobytes()
    data[4:8] = b"TFL3"
    return bytes(data)


def outcome(data, backend="reference"):
    try:
        session = opkiln.InferenceSession(data, backend=backend)
        inputs = {arg: [dim or 1 for dim in arg.shape] for arg in session.get_inputs()}
        # A mutated loop may well be endless, and is then no damaged file.
        if any(math.prod(shape) > MAX_INPUT for shape in inputs.values()) or has_loop(data):
            return "opened"
        session.run(None, {arg.name: np.ones(shape, arg.dtype) for arg, shape in inputs.items()})
    except opkiln.OpkilnError as error:
        return type(error).__name__
    return "ran"


def has_loop(data):
    return "WHILE" in opkiln.frontends.describe(data).operators


def test_mutants_run_or_are_refused(originals):
    outcomes = Counter(outcome(mutant(originals, seed)) for seed in range(1000))
    assert outcomes["ran"] > 100
    assert outcomes["ModelError"] > 100


def test_every_truncation_is_a_model_error():
    data = serialize(layer("CONV_2D"))
    for length in range(8, len(data) - 8, 7):
        with pytest.raises(opkiln.ModelError):
            opkiln.InferenceSession(data[:length])


@pytest.mark.parametrize("bug", [AttributeError, IndexError, KeyError, TypeError, ValueError])
def test_a_bug_of_ours_does_not_pass_for_damage(monkeypatch, bug):
    def broken(*_):
        raise bug

    monkeypatch.setattr(contents, "decode", broken)
    with pytest.raises(bug) as caught:
        opkiln.InferenceSession(serialize(layer("CONV_2D")))
    assert not isinstance(caught.value, opkiln.OpkilnError)


@pytest.mark.parametrize(
    ("stored", "fields", "message"),
    [
        (ints(1000, 0), {"type": schema.TensorType.STRING}, "too short for 1000 strings"),
        (np.int8([1]), {"type": schema.TensorType.STRING}, "too short"),
        (ints(1), {"shape": [0, 1 << 30, 1 << 30, 1 << 30]}, "too large"),
    ],
)
def test_impossible_constants(stored, fields, message):
    with pytest.raises(opkiln.ModelError, match=message):
        opkiln.InferenceSession(serialize(single("RANK", [Spec(stored, fields=fields)], [np.int32])))


STRINGS = fed(ints(0, 0), type=schema.TensorType.STRING)


@pytest.mark.parametrize(
    ("name", "inputs", "result"),
    [
        ("SEGMENT_SUM", [STRINGS, ints(0, 1)], Spec(fields=STRINGS.fields)),
        ("UNSORTED_SEGMENT_MAX", [fed(np.ones(2, np.complex64)), ints(0, 1), ints(2)], np.complex64),
        ("SCATTER_ND", [ints([0], [1]), STRINGS, ints(2)], Spec(fields=STRINGS.fields)),
        ("FULLY_CONNECTED", [fed(noise((1, 2), np.int8), 0.5), noise((1, 2)), ints(1)], Spec(np.int8, 0.5)),
    ],
)
def test_operands_of_the_wrong_type(name, inputs, result):
    assert outcome(serialize(single(name, inputs, [result]))) == "ModelError"


def test_unsigned_integers_under_an_activation_that_reaches_below_zero():
    x = np.uint32([0, 5])
    graph = single("ADD", [fed(x), x], [np.uint32], Add={"fusedActivationFunction": 2})
    assert opkiln.InferenceSession(serialize(graph)).run(None, graph.feeds)[0].tolist() == [0, 1]
