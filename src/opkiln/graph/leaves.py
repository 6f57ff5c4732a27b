"""The operations that the builder itself needs: stored tensors, and the ways between dims and tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.graph import dtypes
from opkiln.graph.dims import Shape, Symbol
from opkiln.graph.dtypes import DType
from opkiln.graph.nodes import Op, TensorType, Value

_COMPARED_BY_CONTENT = 512  # bytes


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A stored tensor. Small ones are equal by content, large ones only to the very same array."""

    array: np.ndarray

    def infer(self) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def reference(self) -> np.ndarray:
        return self.array

    def _identity(self) -> object:
        array = self.array
        if array.nbytes > _COMPARED_BY_CONTENT or array.dtype == dtypes.string:
            return id(array)
        return array.dtype, array.shape, array.tobytes()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity() == other._identity()


@dataclass(frozen=True)
class Dims(Op):
    """A small integer tensor whose elements are dims, such as a shape."""

    elements: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self) -> np.ndarray:
        numbers = np.array([wrap_int64(element) for element in self.elements], np.int64)
        return numbers.astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Extent(Op):
    """Binds a symbol to each element of an int64 tensor: data becomes dims."""

    symbols: tuple[Symbol, ...]
    foldable = False

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def bound_values(self, inputs: list[Any], results: list[Any]) -> list[int]:
        return inputs[0].ravel().tolist()

    def infer(self, x: Value) -> list[TensorType]:
        return []

    def reference(self, x: np.ndarray) -> list[np.ndarray]:
        return []


def wrap_int64(number: Any) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
