"""An NNAPI model as a test file describes it. Building it is part of the test, so the worker does that."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.frontends.nnapi.builder import Model
from opkiln.frontends.nnapi.operands import DTYPES

STORED_LIFETIMES = ("CONSTANT_COPY", "CONSTANT_REFERENCE", "NO_VALUE")


@dataclass(frozen=True)
class NnapiRecipe:
    text: bytes
    """The test's JSON, which takes much less memory than its parsed form."""

    def build(self) -> Model:
        test = json.loads(self.text)
        main = Model()
        referenced = [Model() for _ in test["referenced"]]
        for model, graph in zip([main, *referenced], [test["main"], *test["referenced"]], strict=True):
            for operand in graph["operands"]:
                _add_operand(model, operand, referenced)
            for operation in graph["operations"]:
                model.add_operation(operation["type"], operation["inputs"], operation["outputs"])
            model.identify_inputs_and_outputs(graph["inputs"], graph["outputs"])
            model.relax_float32_to_float16(test["relaxed"])
        return main


def operand_name(index: int) -> str:
    """The name that a session gives an operand. A test's own labels are no use, since they may repeat."""
    return f"operand{index}"


def operand_data(operand: dict[str, Any]) -> Any:
    """An array, or None for an omitted argument."""
    if operand["data"] is None:
        return None
    flat = np.array(operand["data"], DTYPES[operand["type"]])
    return flat.reshape(operand["dims"]) if operand["dims"] or flat.size == 1 else flat


def _add_operand(model: Model, operand: dict[str, Any], referenced: list[Model]) -> None:
    index = model.add_operand(operand["type"], operand["dims"], operand["scale"], operand["zero_point"])
    if channels := operand["channel_quant"]:
        model.set_operand_channel_quant(index, channels["scales"], channels["channel_dim"])
    if operand["lifetime"] == "SUBGRAPH":
        model.set_operand_value(index, referenced[operand["data"][0]])
    elif operand["lifetime"] in STORED_LIFETIMES:
        model.set_operand_value(index, operand_data(operand))
