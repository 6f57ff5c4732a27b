"""Variants that put the operator between DequantizeLinear and QuantizeLinear."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opkiln.conformance.variants.draft import Draft
from opkiln.conformance.variants.drift import drift, keeps_other_outputs
from opkiln.conformance.variants.sole_node import PRODUCTS, SoleNode

STEPS = 255
FINEST_SCALE, COARSEST_SCALE = 2.0**-20, 2.0**20
ERROR_IN_STEPS = 0.75
"""The share of a step that our own error may use. The runtime may use the rest, and be one code off."""
MOST_COARSENING = 4
"""An output keeps at least six of its eight bits, or the case would prove little."""


@dataclass(frozen=True)
class Grid:
    """The real values that the codes of a type stand for."""

    scale: float
    zero_point: np.ndarray

    @classmethod
    def covering(cls, values: np.ndarray, scale: float, dtype: type[np.integer]) -> Self:
        scale = float(np.float32(scale))
        zero_point = np.iinfo(dtype).min + min(round(-float(values.min(initial=0)) / scale), STEPS)
        return cls(scale, np.array(zero_point, dtype))

    def codes(self, values: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.zero_point.dtype)
        unbounded = np.rint(values.astype(np.float64) / self.scale) + self.zero_point
        return np.array(np.clip(unbounded, limits.min, limits.max), self.zero_point.dtype)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((self.codes(values).astype(np.float64) - self.zero_point) * self.scale, np.float32)

    def parameters(self, draft: Draft, name: str) -> tuple[str, str]:
        scale = draft.constant(f"{name}_scale", np.float32(self.scale))
        return scale, draft.constant(f"{name}_zero_point", self.zero_point)


def quant8(draft: Draft, dtype: type[np.integer]) -> Draft | None:
    sole = SoleNode.of(draft, np.float32)
    if not sole or not draft.accepts("QuantizeLinear", np.dtype(np.float32)):
        return None
    values = [*sole.inputs.values(), *sole.outputs.values()]
    if not all(np.isfinite(value).all() and _finest_scale(value) < COARSEST_SCALE for value in values):
        return None
    grids = {name: _input_grid(value, dtype) for name, value in sole.inputs.items()}
    if sole.node.op_type in PRODUCTS:
        _shape_as_a_layer(draft, sole, grids)
    rounded = {name: grids[name].nearest(value) for name, value in sole.inputs.items()}
    if not keeps_other_outputs(sole, rounded):
        return None
    for name, value in sole.outputs.items():
        errors = drift(sole, rounded, value) + draft.tolerance.allowance(value.dtype, np.abs(value))
        error = float(np.max(errors, initial=0))
        scale = max(_finest_scale(value), error / ERROR_IN_STEPS)
        if scale > MOST_COARSENING * _finest_scale(value):
            return None
        grid = Grid.covering(value, scale, dtype)
        draft.follow(name, grid.codes(value), "QuantizeLinear", *grid.parameters(draft, name))
    for name, grid in grids.items():
        draft.precede(name, grid.codes(sole.inputs[name]), "DequantizeLinear", *grid.parameters(draft, name))
    if sole.outputs:  # otherwise an output of this type comes from a Cast, and must be exact
        draft.tolerance = replace(draft.tolerance, steps={np.dtype(dtype).name: 1})
    return draft


def _finest_scale(values: np.ndarray) -> float:
    span = float(values.max(initial=0)) - float(values.min(initial=0))
    return max((span or 1) / STEPS, FINEST_SCALE)


def _input_grid(values: np.ndarray, dtype: type[np.integer]) -> Grid:
    """The scale is a power of two if that holds the values exactly, as it does small integers and halves."""
    finest = _finest_scale(values)
    binary = Grid.covering(values, 2 ** np.ceil(np.log2(finest)), dtype)
    return binary if (binary.nearest(values) == values).all() else Grid.covering(values, finest, dtype)


def _shape_as_a_layer(draft: Draft, sole: SoleNode, grids: dict[str, Grid]) -> None:
    """Stored weights and an int32 bias are what make a runtime choose its integer kernels."""
    data, weights, *bias = filter(None, sole.node.input)
    for name in sorted(({weights, *bias} - {data}) & draft.feeds.keys()):
        draft.constants[name] = draft.feeds.pop(name)
    for name in bias:
        grids[name] = Grid(grids[data].scale * grids[weights].scale, np.array(0, np.int32))
