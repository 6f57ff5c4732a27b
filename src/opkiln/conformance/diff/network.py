"""A model as a list of nodes that can be cut out and run alone, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Values = Mapping[str, Any]


@dataclass(frozen=True)
class NetworkNode:
    number: int
    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return f"#{self.number} {self.operator} {self.name or next(iter(self.outputs), '')!r}"


@dataclass(frozen=True)
class Submodel:
    """Some of a network's nodes as a model of their own, with its feeds."""

    model: bytes
    feeds: dict[str, Any]
    outputs: dict[str, str]
    """Each output's name in this model, by its name in the network."""
    is_tflite: bool = False


class Network(ABC):
    nodes: list[NetworkNode]
    """In running order."""
    outputs: list[str]

    @abstractmethod
    def whole(self, feeds: Values) -> Submodel:
        """The model untouched."""

    @abstractmethod
    def _write(
        self, nodes: Sequence[NetworkNode], inputs: list[str], outputs: list[str], values: Values
    ) -> Submodel: ...

    def cut(self, nodes: Sequence[NetworkNode], outputs: list[str], values: Values) -> Submodel:
        """Cuts `nodes` out, fed from `values`. The nodes that prepare their weights are included."""
        kept = set(nodes)
        read = {name for node in nodes for name in node.inputs}
        for node in reversed(self._constant_nodes(values)):
            if read.intersection(node.outputs):
                kept.add(node)
                read.update(node.inputs)
        ordered = [node for node in self.nodes if node in kept]
        made = {name for node in ordered for name in node.outputs}
        inputs = [name for name in values if name in read and name not in made]
        return self._write(ordered, inputs, outputs, values)

    def results(self, nodes: Sequence[NetworkNode]) -> list[str]:
        """The outputs of `nodes` that anything uses."""
        return [name for node in nodes for name in node.outputs if name in self._used]

    def exits(self, nodes: Sequence[NetworkNode]) -> list[str]:
        """The outputs of `nodes` that the rest of the model uses. Exposing only these keeps fusions on."""
        inside = set(nodes)
        wanted = {name for node in self.nodes if node not in inside for name in node.inputs}
        return [name for name in self.results(nodes) if name in wanted or name in self.outputs]

    @cached_property
    def _used(self) -> set[str]:
        return {*self.outputs, *(name for node in self.nodes for name in node.inputs)}

    def _constant_nodes(self, values: Values) -> list[NetworkNode]:
        """The nodes that do not depend on the model's inputs."""
        varying = set(values).difference(*(node.outputs for node in self.nodes))
        constant = []
        for node in self.nodes:
            if varying.intersection(node.inputs):
                varying.update(node.outputs)
            else:
                constant.append(node)
        return constant
