"""NNAPI test models as compressed JSON Lines: one test a line, with its inputs and expected outputs."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opkiln.conformance.cases import ANYTHING, Case, DataSet, Draws, Tolerance
from opkiln.conformance.files import reading
from opkiln.conformance.nnapi_recipe import NnapiRecipe, operand_data, operand_name

FLOAT32_ALLOWANCE = (1e-5, 5 * 2.0**-23)
FLOAT16_ALLOWANCE = (5 * 2.0**-10, 5 * 2.0**-10)


def recognises(path: Path) -> bool:
    return path.name.endswith(".jsonl.gz") and path.is_file()


def read(path: Path, name: str) -> Iterator[Case]:
    """Cases keep their own names, which are unique throughout the suite."""
    with reading(path):
        lines = gzip.decompress(path.read_bytes()).splitlines()
    for number, line in enumerate(lines, 1):
        if line.strip():
            with reading(f"{path}: line {number}"):
                case = _case(line)
            yield case


def _case(line: bytes) -> Case:
    test = json.loads(line)
    main, must_fail = test["main"], test["expect_failure"]
    operands = main["operands"]
    feeds = {operand_name(index): operand_data(operands[index]) for index in main["inputs"]}
    expected: dict[str, Any] = {}
    for index in main["outputs"]:
        is_compared = not must_fail and not operands[index]["ignored"]
        expected[operand_name(index)] = operand_data(operands[index]) if is_compared else ANYTHING
    if distance := test["multinomial_tolerance"]:
        logits = operand_data(operands[main["operations"][-1]["inputs"][0]])
        (index,) = main["outputs"]
        expected = {operand_name(index): Draws(operand_data(operands[index]), logits, distance)}
    return Case(str(test["name"]), NnapiRecipe(line), [DataSet(feeds, expected)], _tolerance(test), must_fail)


def _tolerance(test: dict[str, Any]) -> Tolerance:
    """Android's own rule, except that int32 results, which are mostly indices and hashes, must be exact."""
    types = {
        operand["type"] for graph in (test["main"], *test["referenced"]) for operand in graph["operands"]
    }
    absolute, relative = (
        FLOAT16_ALLOWANCE if test["relaxed"] or "TENSOR_FLOAT16" in types else FLOAT32_ALLOWANCE
    )
    byte_steps = 3 if "mobilenet" in test["name"] else 1
    return Tolerance(
        absolute, relative, steps={"int8": byte_steps, "uint8": byte_steps, "int16": 1, "uint16": 1}
    )
