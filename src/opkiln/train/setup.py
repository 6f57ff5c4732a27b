"""The choices behind a training run. A checkpoint records them, so that loading it can notice a change."""

import json
import warnings
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.errors import InputError
from opkiln.frontends.onnx.model import OnnxModel
from opkiln.graph import dtypes
from opkiln.train.step import StepConfig


@dataclass(frozen=True)
class Setup:
    essentials: dict[str, str]
    """The choices that must not change, since the stored state would lose its meaning."""
    settings: dict[str, str]
    """The choices whose change gets a warning. The learning rate is not among them."""
    frozen: int
    """A checksum of the weights that are not trained, and so not stored."""

    @classmethod
    def of(
        cls, model: OnnxModel, trained: Collection[str], config: StepConfig, training_mode: bool | None
    ) -> "Setup":
        essentials = {
            "optimizer": type(config.optimizer).__name__,
            "loss": type(config.loss).__name__ if config.loss else "None",
            "precision": config.precision.name,
            "accumulate": str(config.accumulate),
        }
        settings = {
            **vars(config.optimizer),
            **(vars(config.loss) if config.loss else {}),
            "output": config.output,
            "clip_norm": config.clip_norm,
            "training_mode": training_mode,
        }
        del settings["lr"]
        spelt = {name: _spell(value) for name, value in settings.items()}
        operators = Counter(node.qualified_type for node in model.graph.walk())
        spelt |= {f"count of {name} nodes": str(count) for name, count in operators.items()}
        return cls(essentials, spelt, _frozen_checksum(model, trained))

    def require_choices_of(self, earlier: "Setup", path: Path) -> None:
        for name, now in self.essentials.items():
            if (was := earlier.essentials.get(name)) != now:
                raise InputError(f"{path} is from a run with {name} {was}, not {now}")

    def warn_of_changes(self, earlier: "Setup", path: Path) -> None:
        for name in earlier.settings | self.settings:
            was, now = (setup.settings.get(name, "none") for setup in (earlier, self))
            if was != now:
                warnings.warn(f"{path} is from a run with {name} {was}; going on with {now}", stacklevel=3)


def _spell(setting: Any) -> str:
    """The same text for equal settings, such as 1 and 1.0, or a list and an array."""
    if setting is None or isinstance(setting, str | bool):
        return str(setting)
    numbers = np.asarray(setting)
    if numbers.dtype.kind not in "iuf":
        return type(setting).__name__
    return json.dumps(numbers.astype(np.float64).tolist())


def _frozen_checksum(model: OnnxModel, trained: Collection[str]) -> int:
    """Exporters number their tensors anew each time, so names and order do not count.

    Nor do scalars and integers, among which are Dropout's ratio and a fixed batch size.
    """
    return sum(
        zlib.crc32(np.ascontiguousarray(x).view(np.uint8).data)
        for name, x in model.graph.initializers.items()
        if name not in trained and dtypes.is_float(x.dtype) and x.size > 1
    )
