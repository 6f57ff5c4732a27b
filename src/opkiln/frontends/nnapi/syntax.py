"""A finished model as plain data. It has one subgraph, and IF and WHILE call others through operands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opkiln.frontends.mobile.tensors import Encoding
from opkiln.frontends.nnapi.operands import DTYPES, PER_CHANNEL, SCALED
from opkiln.graph import DType


@dataclass(frozen=True, eq=False)
class NnapiOperand:
    index: int
    name: str
    type: str
    shape: tuple[int | None, ...] | None
    """None for an unknown rank or extent."""
    scale: float = 0
    zero_point: int = 0
    channel_scales: tuple[float, ...] = ()
    channel_dim: int = 0
    constant: np.ndarray | None = None
    subgraph: NnapiSubgraph | None = None
    is_omitted: bool = False

    def __str__(self) -> str:
        return f"operand {self.index}"

    @property
    def dtype(self) -> DType:
        return DTYPES[self.type]

    @property
    def is_set(self) -> bool:
        """Whether the model itself gives the value, or says that there is none."""
        return self.constant is not None or self.subgraph is not None or self.is_omitted

    @property
    def encoding(self) -> Encoding:
        if self.type in PER_CHANNEL:
            return Encoding(self.dtype, self.channel_scales, axis=self.channel_dim)
        if self.type in SCALED:
            return Encoding(self.dtype, (self.scale,), (self.zero_point,))
        return Encoding(self.dtype)

    @property
    def spelled_shape(self) -> str:
        return f"[{', '.join(str(extent or '?') for extent in self.shape or ())}]"

    @property
    def quantized_type(self) -> tuple[str, Encoding]:
        return self.type, self.encoding

    @property
    def description(self) -> str:
        shape = f" {self.spelled_shape}" if self.shape else ""
        steps = f" with scale {self.scale:g} and zero point {self.zero_point}" if self.type in SCALED else ""
        return f"{self.type}{shape}{steps}"

    def admits(self, shape: tuple[int | None, ...] | None) -> bool:
        """Whether no known extent or rank contradicts the declared shape."""
        if self.shape is None or shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            mine == theirs or None in (mine, theirs) for mine, theirs in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class NnapiOperation:
    index: int
    type: str
    inputs: tuple[NnapiOperand, ...]
    outputs: tuple[NnapiOperand, ...]

    def __str__(self) -> str:
        return f"operation {self.index} ({self.type})"


@dataclass(frozen=True, eq=False)
class NnapiSubgraph:
    operands: tuple[NnapiOperand, ...]
    operations: tuple[NnapiOperation, ...]
    """In an order in which they can run."""
    inputs: tuple[NnapiOperand, ...]
    outputs: tuple[NnapiOperand, ...]

    @cached_property
    def nesting(self) -> int:
        """The length of the longest chain of subgraphs below this one."""
        return max((1 + operand.subgraph.nesting for operand in self.operands if operand.subgraph), default=0)

    def walk(self) -> Iterator[NnapiSubgraph]:
        """This subgraph and all that it refers to, once each."""
        found, seen = [self], {self}
        for graph in found:
            yield graph
            for operand in graph.operands:
                if operand.subgraph and operand.subgraph not in seen:
                    seen.add(operand.subgraph)
                    found.append(operand.subgraph)
