"""Real TFLite models against both of LiteRT's kernel sets. `pytest -s` prints the table of docs/tflite.md."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

import opkiln
from harness import BACKENDS, shared
from opkiln.peers import relative_l2
from tflite_files import litert, litert_runner

# For each vision model, the values that stand for black and white.
PIXEL_RANGES = {
    "mobilenet_v1_0.25_128_quant": (0, 255),
    "mobilenet_v2_1.0_224_quant": (0, 255),
    "tf2_mobilenet_v2_1.0_224_ptq": (0, 255),
    "ssd_traffic_model": (0, 255),
    "resnet8_cifar10_float": (0, 255),
    "resnet8_cifar10_int8": (-128, 127),
    "face_detection_short_range": (-1, 1),
    "face_landmark": (0, 1),
    "selfie_segmentation": (0, 1),
}
DEFAULT, REFERENCE = "AUTO", "BUILTIN_REF"
# For each model, the kernels that it follows and the relative L2 distance that is allowed. Integers must be
# equal. Floats get about four times what is measured, since other processors sum in other orders.
PINS = {
    "mobilenet_v1_0.25_128_quant": (DEFAULT, 0),
    "mobilenet_v2_1.0_224_quant": (DEFAULT, 0),
    "tf2_mobilenet_v2_1.0_224_ptq": (DEFAULT, 0),
    "ssd_traffic_model": (DEFAULT, 1.2e-7),
    "resnet8_cifar10_float": (REFERENCE, 1e-5),
    "resnet8_cifar10_int8": (DEFAULT, 0),
    "face_detection_short_range": (REFERENCE, 4e-6),
    "face_landmark": (REFERENCE, 2.5e-6),
    "selfie_segmentation": (DEFAULT, 5e-5),
    "kws_ref_model": (DEFAULT, 0),
    "kws_ref_model_float32": (REFERENCE, 4e-4),  # a last bit can move an activation by one int8 step
    "micro_speech_quantized": (REFERENCE, 0),
    "hey_mycroft": (REFERENCE, 1.2e-5),
    "mnist_lstm_float": (REFERENCE, 3e-6),
    "mnist_lstm_int8": (REFERENCE, 0),
    "keyword_scrambled": (REFERENCE, 0),
}


def model_bytes(name):
    return shared(f"tflite/{name}.tflite").read_bytes()


def picture(file, details, black, white, mirrored=False):
    _, height, width, _ = details["shape"]
    with Image.open(shared(f"images/{file}.jpg")) as image:
        pixels = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
    values = pixels[None, :, :: -1 if mirrored else 1] * ((white - black) / 255) + black
    return values.astype(details["dtype"])


def noise(rng, details):
    real, (scale, zero_point) = rng.standard_normal(details["shape"]), details["quantization"]
    if not scale:
        return real.astype(details["dtype"])
    limits = np.iinfo(details["dtype"])
    return (real * limits.max / 8 + zero_point).clip(limits.min, limits.max).astype(details["dtype"])


def calls_for(name):
    """Several calls in a row, so that a model's state takes part."""
    first, *states = litert.Interpreter(model_content=model_bytes(name)).get_input_details()
    if name in PIXEL_RANGES:
        files = ("parrot", "hot_dog")
        arrays = [picture(file, first, *PIXEL_RANGES[name], flip) for flip in (False, True) for file in files]
    else:
        arrays = [noise(np.random.default_rng(seed), first) for seed in range(16)]
    zeros = [np.full(each["shape"], each["quantization"][1], each["dtype"]) for each in states]
    return [[array, *zeros] for array in arrays]


def answers(run, name, input_names):
    """Each output over all the calls."""
    results = [run(dict(zip(input_names, call, strict=True))) for call in calls_for(name)]
    return [np.stack(output) for output in zip(*results, strict=True)]


@cache
def litert_answers(name, kernels):
    return answers(litert_runner(model_bytes(name), kernels), name, range(len(calls_for(name)[0])))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PINS)
def test_a_model_agrees_with_litert(name, backend):
    session = opkiln.InferenceSession(model_bytes(name), backend=backend)
    ours = answers(lambda feeds: session.run(None, feeds), name, [x.name for x in session.get_inputs()])
    default = litert_answers(name, DEFAULT)
    # Only the default kernels have this model's custom operator.
    plain = default if name == "selfie_segmentation" else litert_answers(name, REFERENCE)
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in default]
    distances = relative_l2(ours, default), relative_l2(ours, plain), relative_l2(default, plain)
    print(f"\n| `{name}` | {backend} |", *(f"{distance:.1e} |" for distance in distances))
    kernels, limit = PINS[name]
    assert relative_l2(ours, litert_answers(name, kernels)) <= limit
