"""Solvers: the ways that a back end has of computing a convolution."""

from dataclasses import dataclass
from typing import Self

from opkiln import ops
from opkiln.backends.contraction import as_stored
from opkiln.graph import DType, Value, dims
from opkiln.ops.views import numbers
from opkiln.ops.windows import Ints

Windowed = ops.Conv | ops.ConvTranspose | ops.ConvFilterGradient

IN_GRAPH = "graph"
"""The layout of a convolution inside a model."""

_KINDS = {ops.Conv: "conv", ops.ConvTranspose: "transposed", ops.ConvFilterGradient: "filter-gradient"}


@dataclass(frozen=True)
class Convolution:
    """What the choice of a solver depends on. Shapes are those of the operation, and so channels-last."""

    op: Windowed
    image: Ints
    other: Ints
    """The filters, or for their gradient that of the result."""
    types: tuple[DType, ...]
    """Of the two operands in memory."""
    layout: str = IN_GRAPH
    """Or "NCHW" or "NHWC" for a call on arrays."""
    stored_filters: bool = False
    """Whether they can be packed once for all calls."""

    @classmethod
    def of(cls, op: Windowed, image: Value, other: Value) -> Self:
        """A graph's node, at the sizes of the example call."""
        types = tuple(as_stored(x)[0].dtype for x in (image, other))
        shapes = numbers(image.shape), numbers(other.shape)
        return cls(op.map_dims(dims.example), *shapes, types, IN_GRAPH, other.is_constant)

    @property
    def group_channels(self) -> int:
        return self.image[-1] // self.op.groups

    @property
    def group_outputs(self) -> int:
        return self.other[-1] // self.op.groups

    @property
    def places(self) -> Ints:
        """The spatial shape of the result, or of the gradient that is given."""
        op, space = self.op, self.image[1:-1]
        return numbers(op.result_space(space) if isinstance(op, ops.ConvTranspose) else op.places(space))

    @property
    def key(self) -> str:
        """Its name in the tuning database. A change here is a new version of that format."""
        op = self.op
        lists = {"image": self.image, "other": self.other, "size": op.size, "stride": op.strides}
        lists |= {"dilation": op.dilations, "before": numbers(op.before), "after": numbers(op.after)}
        return " ".join(
            [
                _KINDS[type(op)],
                self.layout + ("+stored" if self.stored_filters else ""),
                *(dtype.name for dtype in self.types),
                *(f"{name}={'x'.join(map(str, values))}" for name, values in lists.items()),
                f"groups={op.groups}",
            ]
        )


@dataclass(frozen=True)
class Solver:
    name: str
    copies_image: bool = False
    """Whether its memory grows with the image, so that a large one is best given to it in pieces."""

    def obstacle(self, conv: Convolution) -> str | None:
        """Why it does not apply, or None if it does."""
        return None
