"""Finds where in a model two back ends diverge, and cuts those nodes out as a test."""

from pathlib import Path

from opkiln.conformance.diff.gaps import Gap, Limits
from opkiln.conformance.diff.network import Network
from opkiln.conformance.diff.onnx_network import OnnxNetwork
from opkiln.conformance.diff.repro import write_repro
from opkiln.conformance.diff.search import Fault, Findings, compare
from opkiln.conformance.diff.side import Side

__all__ = [
    "Fault",
    "Findings",
    "Gap",
    "Limits",
    "Network",
    "Runtime",
    "Side",
    "compare",
    "read_network",
    "write_repro",
]

Runtime = Side
"""Its older name."""


def read_network(path: Path) -> Network:
    with path.open("rb") as stream:
        if stream.read(8)[4:] != b"TFL3":
            return OnnxNetwork(path)
    from opkiln.conformance.diff.tflite_network import TfliteNetwork

    return TfliteNetwork(path)
