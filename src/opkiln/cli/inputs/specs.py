"""An input's *spec* is its name, type and shape. `--shape`, `--dim` and other inputs narrow the shape."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opkiln import NodeArg
from opkiln.cli.display import format_names, format_shape
from opkiln.errors import InputError

DeclaredDim = int | str | None
"""A size, the name of a dynamic dimension, or None for one without a name."""


@dataclass(frozen=True)
class InputSpec:
    name: str
    type: str
    dtype: np.dtype | None
    shape: Sequence[DeclaredDim] | None

    def __str__(self) -> str:
        return f"{self.name!r} ({self.type} {format_shape(self.shape)})"

    def with_dims(self, sizes: Mapping[str, int]) -> Self:
        if self.shape is None:
            return self
        return replace(
            self, shape=[sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in self.shape]
        )

    def with_shape(self, shape: Sequence[int]) -> Self:
        if self.shape is not None and not _fits(shape, self.shape):
            raise InputError(f"--shape {format_shape(shape)} does not fit input {self}")
        return replace(self, shape=shape)

    def sizes_in(self, shape: Sequence[int]) -> dict[str, int]:
        """The sizes that a concrete shape gives to this spec's named dimensions."""
        return {dim: size for dim, size in zip(self.shape or (), shape, strict=False) if isinstance(dim, str)}


def make_specs(inputs: Iterable[NodeArg], shapes: Sequence[str], dims: Sequence[str]) -> dict[str, InputSpec]:
    """The specs of a model's inputs, narrowed by the values of `--shape` and `--dim`."""
    specs = {
        value.name: InputSpec(value.name, value.type, value.dtype, value.declared_shape) for value in inputs
    }
    sizes = dict(_parse_dim(text, specs) for text in dims)
    for text in shapes:
        spec, shape = _parse_shape(text, specs)
        sizes = spec.sizes_in(shape) | sizes
        specs[spec.name] = spec.with_dims(sizes).with_shape(shape)
    return {name: spec.with_dims(sizes) for name, spec in specs.items()}


def find_spec(name: str, specs: Mapping[str, InputSpec]) -> InputSpec:
    if name not in specs:
        raise InputError(f"the model has no input {name!r}; its inputs are {format_names(specs)}")
    return specs[name]


def _fits(shape: Sequence[int], declared: Sequence[DeclaredDim]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(size == dim for size, dim in pairs if isinstance(dim, int))


def _parse_dim(text: str, specs: Mapping[str, InputSpec]) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise InputError(f"--dim takes NAME=SIZE, as in batch=4, not {text!r}")
    named = sorted({dim for spec in specs.values() for dim in spec.shape or () if isinstance(dim, str)})
    if name not in named:
        raise InputError(f"the model has no dimension {name!r}; its named ones are {format_names(named)}")
    return name, int(size)


def _parse_shape(text: str, specs: Mapping[str, InputSpec]) -> tuple[InputSpec, list[int]]:
    name, _, spelled = text.rpartition("=")
    sizes = re.split(r"[x,]\s*", spelled.strip("[]"))
    if not all(size.isdecimal() for size in sizes):
        raise InputError(f"--shape takes [NAME=]SIZES, as in x=1x3x224x224, not {text!r}")
    if not name and len(specs) != 1:
        raise InputError(f"--shape {text} needs NAME= to choose among the inputs {format_names(specs)}")
    return find_spec(name or next(iter(specs)), specs), [int(size) for size in sizes]
