"""opkiln as an `onnx.backend`, the interface through which ONNX's own tools call a runtime.

>>> (y,) = opkiln.onnx_backend.prepare(model, backend="reference").run([x])

The module itself has the functions of `OpkilnBackend`, so ONNX's `BackendTest` takes either.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import opkiln
from opkiln.errors import InputError, UnsupportedError
from opkiln.session.devices import why_no_gpu


class OpkilnRep(BackendRep):
    """A prepared model."""

    def __init__(self, session: opkiln.InferenceSession) -> None:
        self.session = session
        self._input_names = [arg.name for arg in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [arg.name for arg in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict by name, or one array. Outputs go by index or name."""
        return self._outputs(*self.session.run(None, _by_name(self._input_names, inputs)))


class OpkilnBackend(Backend):
    """Keywords: `backend` is "cpu", "gpu" or "reference", and `options` a `SessionOptions`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU" or (device in ("CUDA", "CUDA:0") and not why_no_gpu())

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return cls.supports_device(device) and not opkiln.describe(model).unsupported
        except UnsupportedError:
            return False

    @classmethod
    def prepare(
        cls,
        model: Any,
        device: str = "CPU",
        *,
        backend: str = "cpu",
        options: opkiln.SessionOptions | None = None,
        **kwargs: Any,
    ) -> OpkilnRep:
        if not cls.supports_device(device):
            raise UnsupportedError(f"there is no device {device!r}; choose 'CPU', or with a GPU 'CUDA'")
        return OpkilnRep(
            opkiln.InferenceSession(model, options, backend="gpu" if "CUDA" in device else backend)
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, under the newest opset of its domain unless `opset_version` names another."""
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        versions = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        versions[node.domain] = kwargs.pop("opset_version", versions.get(node.domain, 1))
        imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        return cls.run_model(helper.make_model(graph, opset_imports=imports), feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"expected {len(names)} inputs ({', '.join(names)}), not {len(values)}")
    return dict(zip(names, values, strict=True))


def _type_of(value: Any) -> onnx.TypeProto:
    """A list of arrays is a sequence, and None an absent optional. Empty ones hold floats."""
    if value is None:
        return helper.make_optional_type_proto(_type_of(np.float32(0)))
    if isinstance(value, list) and all(isinstance(member, np.ndarray) for member in value):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)


is_compatible = OpkilnBackend.is_compatible
prepare = OpkilnBackend.prepare
run_model = OpkilnBackend.run_model
run_node = OpkilnBackend.run_node
supports_device = OpkilnBackend.supports_device
