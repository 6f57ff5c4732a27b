"""Folded constants, computed once for all plans of a session.

Two plans are lowered separately, so their constants are different nodes. They are recognised by their
*recipe*: the operation and the recipes of its inputs, down to the model's own arrays.
"""

import itertools
import weakref
from typing import Any

from opkiln.graph import Op, Value
from opkiln.graph.evaluate import evaluate


class FoldedConstant:
    """Holds the array for as long as some plan holds the recipe."""

    _serials = itertools.count()

    def __init__(self) -> None:
        self.serial = next(self._serials)
        self.array: Any = None


class ConstantStore:
    def __init__(self) -> None:
        # A `WeakValueDictionary` would run a callback for each dropped recipe, in which Ctrl-C is lost.
        self._folded: dict[tuple[Op, int, tuple[int, ...]], weakref.ref[FoldedConstant]] = {}

    def fold(self, value: Value, seen: dict[Value, FoldedConstant]) -> Any:
        """The array of a constant value. The caller keeps `seen`, and with it the arrays, alive."""
        if not seen:  # a new plan, which may have pushed an old one out
            self._folded = {key: recipe for key, recipe in self._folded.copy().items() if recipe()}
        recipe = self._recipe(value, seen)
        if recipe.array is None:
            recipe.array = evaluate(value, lookup=lambda x: seen[x].array)
        return recipe.array

    def _recipe(self, value: Value, seen: dict[Value, FoldedConstant]) -> FoldedConstant:
        pending = [value]
        while pending:
            top = pending[-1]
            assert top.node is not None
            if missing := [x for x in top.inputs if x not in seen]:
                pending += missing
                continue
            key = top.node.op, top.node.outputs.index(top), tuple(seen[x].serial for x in top.inputs)
            reference = self._folded.get(key)
            recipe = reference() if reference else None
            if recipe is None:
                self._folded[key] = weakref.ref(recipe := FoldedConstant())
            seen[pending.pop()] = recipe
        return seen[value]
