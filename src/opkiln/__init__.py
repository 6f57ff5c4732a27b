"""A neural-network runtime that compiles models to machine code.

>>> session = opkiln.InferenceSession("model.onnx")
>>> (scores,) = session.run(None, {"image": image})
"""

import importlib
from typing import Any

from opkiln.backends.common.plan import StepProfile
from opkiln.backends.gpu.device import DeviceTensor
from opkiln.errors import GradientError, InputError, ModelError, OpkilnError, ResourceError, UnsupportedError
from opkiln.frontends import describe
from opkiln.frontends.model import ModelMetadata, ModelSummary, NodeArg
from opkiln.host.custom import register_operator
from opkiln.session.environment import (
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from opkiln.session.inference import InferenceSession
from opkiln.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opkiln.session.values import IOBinding, OrtValue

__version__ = "0.1.0"

__all__ = [
    "DeviceTensor",
    "ExecutionMode",
    "ExecutionOrder",
    "GradientError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "ModelError",
    "ModelMetadata",
    "ModelSummary",
    "NodeArg",
    "OpkilnError",
    "OrtValue",
    "ResourceError",
    "RunOptions",
    "SessionOptions",
    "StepProfile",
    "UnsupportedError",
    "describe",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "register_operator",
    "set_default_logger_severity",
]


_TRAINING = {"Trainer": "trainer", "value_and_grad": "derivatives", "gradcheck": "derivatives"}


def __getattr__(name: str) -> Any:
    """What most programs never need loads on first use."""
    if name in _TRAINING:
        return getattr(importlib.import_module(f"{__name__}.train.{_TRAINING[name]}"), name)
    if name in ("conv", "lite", "losses", "nnapi", "onnx_backend", "optim"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
