"""Solvers: the ways that a back end has of computing a convolution."""

from dataclasses import dataclass, replace
from typing import Self

from opkiln import ops
from opkiln.backends.common.contraction import as_stored
from opkiln.graph import Dim, DType, Expr, Shape, Value, dims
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
    """The filters. For a filter gradient, the gradient of the convolution's result."""
    types: tuple[DType, ...]
    """Of the two operands in memory."""
    layout: str = IN_GRAPH
    """`IN_GRAPH`, or "NCHW" or "NHWC" for a call on arrays."""
    stored_filters: bool = False
    """Whether the filters are constants, which can be packed once for all calls."""
    needs_exact: bool = False
    """Whether the rounding of a solver that is not exact would show."""
    dynamic_key: str | None = None
    """If some sizes change from call to call: the key, with `*` for each of those."""

    @classmethod
    def of(cls, op: Windowed, image: Value, other: Value) -> Self:
        """For a graph's node. Dynamic dims get typical sizes, so the choice depends on no call."""
        types = tuple(as_stored(x)[0].dtype for x in (image, other))
        image_shape, other_shape = (tuple(map(_typical_extent, x.shape)) for x in (image, other))
        if isinstance(image.shape[-1], Expr):  # nor is the number of channels in a group
            image_shape = (*image_shape[:-1], image_shape[-1] * op.groups)
        typical = cls(
            op.map_dims(_typical_extent), image_shape, other_shape, types, IN_GRAPH, other.is_constant
        )
        return replace(typical, dynamic_key=typical._key(op, image.shape, other.shape))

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
        return self._key(self.op, self.image, self.other)

    def _key(self, op: Windowed, image: Shape, other: Shape) -> str:
        def spell(values: Shape) -> str:
            return "x".join("*" if isinstance(value, Expr) else str(value) for value in values)

        lists = {"image": image, "other": other, "size": op.size, "stride": op.strides}
        lists |= {"dilation": op.dilations, "before": op.before, "after": op.after}
        return " ".join(
            [
                _KINDS[type(op)],
                self.layout + ("+stored" if self.stored_filters else ""),
                *(dtype.name for dtype in self.types),
                *(f"{name}={spell(values)}" for name, values in lists.items()),
                f"groups={op.groups}",
            ]
        )


def _typical_extent(dim: Dim) -> int:
    """A dynamic dim is never taken for 0 or 1, which some solvers rely on."""
    return max(dims.typical(dim), 2) if isinstance(dim, Expr) else dim


@dataclass(frozen=True)
class Solver:
    name: str
    copies_image: bool = False
    """Whether its memory grows with the image, so that a large one is best given to it in pieces."""
    is_exact: bool = True
    """Whether it only sums the products, so that whole numbers stay whole and zeros stay zero."""

    def obstacle(self, conv: Convolution) -> str | None:
        """Why it does not apply, or None if it does."""
        return None
