"""Which operators opkiln has, read from the front ends' own tables."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from opkiln.frontends.nnapi import operations  # noqa: F401 (this import and its like fill the registries)
from opkiln.frontends.nnapi.registry import OPERATIONS
from opkiln.frontends.onnx import operators, registry  # noqa: F401
from opkiln.frontends.tflite import operators as tflite_operators  # noqa: F401
from opkiln.frontends.tflite.registry import OPERATORS
from opkiln.frontends.tflite.schema import OPERATOR_NAMES

TFLITE_MARKERS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
"""Codes in the schema's list that are not operators."""


@dataclass(frozen=True)
class OperatorSet:
    """One format, or one domain of it."""

    title: str
    supported: dict[str, str]
    """The versions of each operator that run, in words; empty where a format has no versions."""
    missing: list[str]
    """What the format defines and opkiln lacks, where the format publishes a list."""


def operator_sets() -> list[OperatorSet]:
    tflite_missing = set(OPERATOR_NAMES.values()) - OPERATORS.keys() - TFLITE_MARKERS
    return [
        *_onnx_sets(),
        OperatorSet("TFLite", dict.fromkeys(sorted(OPERATORS), ""), sorted(tflite_missing)),
        OperatorSet("NNAPI", dict.fromkeys(sorted(OPERATIONS), ""), []),
    ]


def _onnx_sets() -> Iterator[OperatorSet]:
    defined: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for schema in onnx.defs.get_all_schemas_with_history():
        defined[schema.domain][schema.name].append(schema.since_version)
    for domain in sorted(defined.keys() | {domain for domain, _ in registry.OPERATORS}):
        supported = {
            name: _onnx_versions(min(version.since for version in versions), defined[domain].get(name, []))
            for (owner, name), versions in sorted(registry.OPERATORS.items())
            if owner == domain
        }
        yield OperatorSet(domain or "ai.onnx", supported, sorted(defined[domain].keys() - supported.keys()))


def _onnx_versions(since: int, defined: list[int]) -> str:
    """The first opset under which the operator runs: both we and the standard must have it by then."""
    return f"{max(since, min(defined, default=since))}+"
