"""An ONNX model as a function of its inputs and some of its initializers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opkiln import frontends
from opkiln.errors import UnsupportedError
from opkiln.frontends.model import NodeArg
from opkiln.frontends.onnx.model import OnnxModel
from opkiln.session.feeds import checker, unknown_name
from opkiln.session.request import Feeds, SessionSignature, inputs_for, require_mapping


def open_onnx(source: Any) -> OnnxModel:
    model = frontends.load(source)
    if not isinstance(model, OnnxModel):
        raise UnsupportedError("only ONNX models can be differentiated")
    model.require_supported()
    return model


def output_name(model: OnnxModel, output: str | None) -> str:
    """Any tensor's name; by default the first output's."""
    if output is not None and output not in model.tensor_names():
        raise unknown_name("output", output, [arg.name for arg in model.outputs], model.tensor_names())
    return output or model.outputs[0].name


@dataclass(frozen=True)
class FedInputs:
    """The inputs that a call gives, in the model's order."""

    inputs: tuple[NodeArg, ...]

    @classmethod
    def of(cls, model: OnnxModel, feeds: Feeds) -> "FedInputs":
        require_mapping(feeds)
        return cls(tuple(inputs_for(SessionSignature.of(model, {}), frozenset(feeds))))

    @property
    def names(self) -> list[str]:
        return [arg.name for arg in self.inputs]

    @property
    def shapes(self) -> Sequence[Any]:
        return [arg.declared_shape for arg in self.inputs]

    def arrays(self, feeds: Feeds, takes_gpu: bool = False) -> list[Any]:
        return [checker(arg, takes_gpu)(feeds.get(arg.name)) for arg in self.inputs]
