"""What the integers of a quantized model's inputs and outputs mean."""

from typing import NamedTuple

import numpy as np

from opkiln.frontends.model import Model


class Quantization(NamedTuple):
    scale: float
    zero_point: int

    def encode(self, real: np.ndarray, dtype: np.dtype) -> np.ndarray:
        limits = np.iinfo(dtype)
        return (np.rint(real / self.scale) + self.zero_point).clip(limits.min, limits.max).astype(dtype)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.float64) - self.zero_point) * self.scale

    def holds_probabilities(self, dtype: np.dtype) -> bool:
        """Whether the type's integers stand for the range from 0 to 1."""
        lowest, highest = self.decode(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max]))
        return bool(lowest == 0 and highest < 1.001)


def quantizations(model: Model) -> dict[str, Quantization]:
    """The scale and zero point of each tensor that has one of each, by name. Only TFLite states them."""
    from opkiln.frontends.tflite.model import TfliteModel

    if not isinstance(model, TfliteModel):
        return {}
    return {
        name: Quantization(info.encoding.scale, info.encoding.zero_point)
        for name, info in zip(model.graph.names, model.graph.tensors, strict=True)
        if len(info.encoding.scales) == 1
    }
