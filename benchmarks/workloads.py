"""The suite: each workload is a model and seeded inputs of one size.

workload = WORKLOADS["minilm-1x128"]
session = opkiln.InferenceSession(workload.path())
session.run(None, workload.feeds())
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks.models import find_tflite, obtain
from opkiln.peers import Runtime

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    model: str
    draw: Callable[[Generator], Feeds]
    native: Runtime = Runtime.ONNXRUNTIME
    """The runtime that the model's format belongs to."""

    def path(self) -> Path:
        return find_tflite(self.model) if self.native is Runtime.LITERT else obtain(self.model)

    def suits(self, runtime: Runtime) -> bool:
        return runtime in (Runtime.OPKILN, self.native, Runtime.OPENVINO)

    def feeds(self, seed: int = 0) -> Feeds:
        return self.draw(np.random.default_rng(seed))


def pictures(rng: Generator, batch: int) -> Feeds:
    return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}


def sentences(rng: Generator, batch: int, length: int) -> Feeds:
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def audio_chunk(rng: Generator, samples: int) -> Feeds:
    return {
        "input": 0.1 * rng.standard_normal((1, samples), np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }


def phonemes(rng: Generator, length: int) -> Feeds:
    return {
        "input": rng.integers(1, 100, (1, length)),
        "input_lengths": np.array([length], np.int64),
        # Both noise scales are zero, which makes the speech deterministic.
        "scales": np.array([0, 1, 0], np.float32),
    }


def next_token(rng: Generator, cached: int) -> Feeds:
    cache = {
        f"past_key_values.{layer}.{part}": rng.standard_normal((1, 12, cached, 64), np.float32)
        for layer in range(6)
        for part in ("key", "value")
    }
    mask = np.ones((1, cached + 1), np.int64)
    return {"input_ids": rng.integers(0, 50000, (1, 1)), "attention_mask": mask, **cache}


def spectrogram(rng: Generator) -> Feeds:
    return {"input_features": 0.5 * rng.standard_normal((1, 80, 3000), np.float32)}


def transcript(rng: Generator, length: int) -> Feeds:
    return {
        "input_ids": rng.integers(0, 50000, (1, length)),
        "encoder_hidden_states": rng.standard_normal((1, 1500, 384), np.float32),
    }


def quantized(rng: Generator, name: str, shape: tuple[int, ...], dtype: type[np.integer]) -> Feeds:
    return {name: rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)}


def face_crop(rng: Generator) -> Feeds:
    return {"input_1": rng.random((1, 192, 192, 3), np.float32)}


TFLITE_INPUTS = {
    "tf2_mobilenet_v2_1.0_224_ptq": partial(quantized, name="input", shape=(1, 224, 224, 3), dtype=np.uint8),
    "face_landmark": face_crop,
    "kws_ref_model": partial(quantized, name="input_1", shape=(1, 49, 10, 1), dtype=np.int8),
}

WORKLOADS = {
    "resnet50": Workload("resnet50", partial(pictures, batch=1)),
    "vit-base": Workload("vit-base", partial(pictures, batch=1)),
    "minilm-1x16": Workload("minilm", partial(sentences, batch=1, length=16)),
    "minilm-1x128": Workload("minilm", partial(sentences, batch=1, length=128)),
    "minilm-8x256": Workload("minilm", partial(sentences, batch=8, length=256)),
    "minilm-int8-1x128": Workload("minilm-int8", partial(sentences, batch=1, length=128)),
    "silero-vad": Workload("silero-vad", partial(audio_chunk, samples=576)),
    "piper": Workload("piper", partial(phonemes, length=40)),
    "distilgpt2": Workload("distilgpt2", partial(next_token, cached=512)),
    "whisper-tiny-encoder": Workload("whisper-tiny-encoder", spectrogram),
    "whisper-tiny-decoder": Workload("whisper-tiny-decoder", partial(transcript, length=16)),
    **{name: Workload(name, draw, Runtime.LITERT) for name, draw in TFLITE_INPUTS.items()},
}
