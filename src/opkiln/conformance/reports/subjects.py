"""What a case is about: its operators and its element type, read from its model."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from opkiln.conformance.cases import Case
from opkiln.conformance.nnapi_recipe import NnapiRecipe
from opkiln.errors import OpkilnError
from opkiln.frontends import describe
from opkiln.graph import dtypes

FLAG_TYPES = ("bool", "bool8")


class Subject(NamedTuple):
    operators: list[str]
    type: str


def subject_of(case: Case) -> Subject:
    if isinstance(case.model, NnapiRecipe):
        return _nnapi_subject(case.model)
    try:
        summary = describe(case.model)
    except OpkilnError:  # some models are invalid on purpose
        return _subject([], [])
    declared = (*summary.inputs, *summary.outputs)
    return _subject(summary.operators, [dtypes.name(arg.dtype) for arg in declared if arg.dtype is not None])


def _nnapi_subject(recipe: NnapiRecipe) -> Subject:
    test = json.loads(recipe.text)
    main = test["main"]
    types = (main["operands"][index]["type"] for index in (*main["inputs"], *main["outputs"]))
    return _subject(
        (step["type"] for graph in (main, *test["referenced"]) for step in graph.get("operations", ())),
        [str(name).removeprefix("TENSOR_").lower() for name in types],
    )


def _subject(operators: Iterable[object], types: list[str]) -> Subject:
    """Constants and booleans mostly serve other operators and types, so they count only when alone."""
    names = set(map(str, operators))
    if names != {"Constant"}:
        names.discard("Constant")
    data_types = [name for name in types if name not in FLAG_TYPES] or types
    return Subject(sorted(names) or ["(unknown)"], data_types[0] if data_types else "other")
