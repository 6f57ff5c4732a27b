"""`opkiln.nnapi.Model`: the calls of `ANeuralNetworksModel`, in Python."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from opkiln.errors import ModelError, OpkilnError
from opkiln.frontends.nnapi.model import NnapiModel
from opkiln.frontends.nnapi.operand_checks import as_constant, check_channel_scales, check_quantization
from opkiln.frontends.nnapi.operands import DTYPES, TENSORS
from opkiln.frontends.nnapi.syntax import NnapiOperand, NnapiOperation, NnapiSubgraph
from opkiln.frontends.nnapi.validation import checked_subgraph

DEFAULT_LOOP_TIMEOUT = 2.0
MAX_LOOP_TIMEOUT = 15.0
MAX_NESTING = 32
_PREFIX = "ANEURALNETWORKS_"


class Model:
    """A network under construction. A session takes a copy, so later changes do not reach it.

    Types and operations go by their NNAPI names, with or without `ANEURALNETWORKS_`.
    """

    def __init__(self) -> None:
        self._operands: list[NnapiOperand] = []
        self._names: set[str] = set()
        self._referenced: dict[int, Model] = {}
        self._operations: list[tuple[str, list[int], list[int]]] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._loop_timeout = DEFAULT_LOOP_TIMEOUT
        self.is_relaxed = False

    def add_operand(
        self,
        type: str,
        dims: Iterable[int] | None = None,
        scale: float = 0.0,
        zero_point: int = 0,
        name: str | None = None,
    ) -> int:
        """Returns the index. An extent of 0 is unknown, as is the rank of a tensor without dims.

        Sessions know operand 3 as "operand3", unless it has a `name`.
        """
        index = len(self._operands)
        what, type = f"operand {index}", _unprefixed(type, "an operand's type")
        name = f"operand{index}" if name is None else name
        if type not in DTYPES:
            raise ModelError(f"{what}: there is no type {type!r}; choose from {', '.join(DTYPES)}")
        if not isinstance(name, str) or name in self._names:
            raise ModelError(f"{what}: its name must be a string that no other operand has, not {name!r}")
        extents = _integers(() if dims is None else dims, f"{what}: dims")
        if extents and type not in TENSORS:
            raise ModelError(f"{what}: a {type} is a scalar, so it cannot have dims {extents}")
        if not all(0 <= extent < 1 << 32 for extent in extents):
            raise ModelError(f"{what}: dims must lie in 0..{(1 << 32) - 1}, not {extents}")
        has_unknown_rank = type in TENSORS and not extents
        shape = None if has_unknown_rank else tuple(extent or None for extent in extents)
        (scale,) = _floats([scale], f"{what}: the scale")
        (zero_point,) = _integers([zero_point], f"{what}: the zero point")
        operand = NnapiOperand(index, name, type, shape, scale, zero_point)
        check_quantization(operand)
        self._operands.append(operand)
        self._names.add(name)
        return index

    def set_operand_value(self, index: int, value: Any) -> None:
        """An array or scalar, which is copied; a `Model` for a SUBGRAPH; or None for an omitted argument."""
        operand = self._operand(index, "set_operand_value")
        if isinstance(value, Model) != (operand.type == "SUBGRAPH"):
            raise ModelError(f"{operand}: a {operand.type} cannot be set to a {type(value).__name__}")
        if isinstance(value, Model):
            self._referenced[operand.index] = value
        else:
            constant = None if value is None else as_constant(operand, value)
            self._operands[operand.index] = replace(operand, constant=constant, is_omitted=value is None)

    def set_operand_channel_quant(self, index: int, scales: Iterable[float], channel_dim: int) -> None:
        operand = self._operand(index, "set_operand_channel_quant")
        (axis,) = _integers([channel_dim], f"{operand}: channel_dim")
        operand = replace(operand, channel_scales=_floats(scales, f"{operand}: scales"), channel_dim=axis)
        check_channel_scales(operand)
        self._operands[operand.index] = operand

    def add_operation(self, type: str, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """Operations may be added in any order."""
        type = _unprefixed(type, "an operation's type")
        what = f"operation {len(self._operations)} ({type})"
        self._operations.append(
            (type, self._indices(inputs, f"{what}: inputs"), self._indices(outputs, f"{what}: outputs"))
        )

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        input_indices = self._indices(inputs, "the model's inputs")
        output_indices = self._indices(outputs, "the model's outputs")
        self._inputs, self._outputs = input_indices, output_indices

    def relax_float32_to_float16(self, allow: bool = True) -> None:
        """Permit float32 work at float16 precision. The back ends keep float32 all the same."""
        self.is_relaxed = bool(allow)

    def set_loop_timeout(self, seconds: float) -> None:
        """How long the WHILE loops of one run may take. As in NNAPI, more than 15 s counts as 15 s."""
        if not isinstance(seconds, Real) or not seconds > 0:
            raise ModelError(f"the loop timeout must be a positive number of seconds, not {seconds!r}")
        self._loop_timeout = min(float(seconds), MAX_LOOP_TIMEOUT)

    def finish(self) -> NnapiModel:
        """Check the model as it stands and return a frozen copy. Making a session does this."""
        return NnapiModel(self._freeze({}, ()), self._loop_timeout)

    def _freeze(self, done: dict[Model, NnapiSubgraph], callers: tuple[Model, ...]) -> NnapiSubgraph:
        if self in callers:
            raise ModelError("a model cannot refer to itself, directly or through others")
        nesting_below = done[self].nesting if self in done else 0
        if len(callers) + nesting_below > MAX_NESTING:
            raise ModelError(f"subgraphs may nest at most {MAX_NESTING} deep")
        if self in done:
            return done[self]
        operands = list(self._operands)
        for index, model in self._referenced.items():
            try:
                operands[index] = replace(operands[index], subgraph=model._freeze(done, (*callers, self)))
            except OpkilnError as error:
                raise type(error)(f"in the subgraph of operand {index}: {error}") from None

        def pick(indices: list[int]) -> tuple[NnapiOperand, ...]:
            return tuple(operands[index] for index in indices)

        operations = [
            NnapiOperation(index, name, pick(inputs), pick(outputs))
            for index, (name, inputs, outputs) in enumerate(self._operations)
        ]
        done[self] = checked_subgraph(operands, operations, pick(self._inputs), pick(self._outputs))
        return done[self]

    def _operand(self, index: int, what: str) -> NnapiOperand:
        return self._operands[self._indices([index], what)[0]]

    def _indices(self, given: Iterable[int], what: str) -> list[int]:
        indices = _integers(given, what)
        for index in indices:
            if not 0 <= index < len(self._operands):
                raise ModelError(f"{what}: there is no operand {index}; the model has {len(self._operands)}")
        return indices


def _unprefixed(name: str, what: str) -> str:
    if not isinstance(name, str):
        raise ModelError(f"{what} is given by its name, as a string, not as {name!r}")
    return name.removeprefix(_PREFIX)


def _integers(given: Iterable[int], what: str) -> list[int]:
    try:
        return list(map(operator.index, given))
    except TypeError as error:
        raise ModelError(f"{what}: {error}") from error


def _floats(given: Iterable[float], what: str) -> tuple[float, ...]:
    """Rounded to float32, as NNAPI stores scales."""
    try:
        with np.errstate(over="ignore"):
            return tuple(float(np.float32(float(number))) for number in given)
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{what}: {error}") from error
