"""Operators that read and write elements by index."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored
from opkiln.conformance.suite.operands import MOVED_TYPES, SHAPES, elements, every_axis, ints

COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "none": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
INVALID = {"beyond_the_end": 3, "before_the_start": -4, "wraps_in_int32": 2**32 + 1, "least_int64": -(2**63)}
"""Indices into an axis of 3."""


def forms() -> Iterator[Form]:
    yield from _gathers()
    yield from _by_element()
    yield from _by_coordinates()
    yield from _invalid_indices()
    yield from _along_time()


def _arrays() -> dict[str, np.ndarray]:
    """Each has 2 rows."""
    arrays = {label(dtype): elements([2, 3], dtype) for dtype in MOVED_TYPES}
    return arrays | {name: sample(SHAPES[name]) for name in ("rank5", "zero_sized")}


def _gathers() -> Iterator[Form]:
    x = sample([3, 4, 5])
    choices = {"rank0": ints(-2), "matrix": np.array([[2, -3], [2, 1]], np.int32), "zero_sized": ints([])}
    for (name, indices), axis in product(choices.items(), every_axis(3)):
        yield Form("Gather", label(name, "axis", axis), [x, indices], x.take(indices, axis), {"axis": axis})
    for name, x in _arrays().items():
        yield Form("Gather", name, [x, stored([1, -2, 1])], x[[1, 0, 1]])
        yield Form("GatherND", name, [x, ints([[1], [-2]])], x[::-1])
        yield Form("GatherElements", name, [x, np.ones(x[:1].shape, np.int64)], x[1:])
        yield Form("ScatterND", name, [x, ints([[-1]]), x[:1]], x[[0, 0]])
        yield Form("ScatterElements", name, [x, np.ones(x[:1].shape, np.int64), x[:1]], x[[0, 0]])


def _scattered(x: np.ndarray, places: list[Any], updates: np.ndarray, reduction: str) -> np.ndarray:
    y = x.copy()
    for place, update in zip(places, updates, strict=True):
        y[place] = COMBINE[reduction](y[place], update)
    return y


def _by_element() -> Iterator[Form]:
    x, updates = sample([3, 4, 3]), sample([2, 3, 2])
    for axis, reduction in product(every_axis(3), COMBINE):
        indices = sample(updates.shape, np.int64, -3, 2)
        if reduction == "none":  # which of two writes to one place wins is undefined
            indices = indices.take([0], axis) % 3 - np.indices(updates.shape)[axis]
        coordinates = np.indices(updates.shape)
        coordinates[axis] = indices
        y = _scattered(
            x, [tuple(place) for place in coordinates.reshape(3, -1).T], updates.ravel(), reduction
        )
        name, along, inputs = label("axis", axis), {"axis": axis}, [x, indices, updates]
        yield Form("ScatterElements", label(name, reduction), inputs, y, {**along, "reduction": reduction})
        if reduction == "none":
            yield Form("Scatter", name, inputs, y, along, opset=10)
            yield Form("GatherElements", name, [x, indices], x[tuple(coordinates)], along)


def _by_coordinates() -> Iterator[Form]:
    x = sample([3, 3, 3])
    for depth in (1, 2, 3):
        for reduction in COMBINE:
            # Without a reduction, no two rows may name the same place.
            third = [1, -3, 2] if reduction == "none" else [2, 1, 0]
            indices = ints([[0, 2, -1], [-1, 1, 0], third])[:, :depth]
            updates = sample([3] * (4 - depth), seed=1)
            y = _scattered(x, [tuple(place) for place in indices], updates, reduction)
            name = label("depth", depth, reduction)
            yield Form("ScatterND", name, [x, indices, updates], y, {"reduction": reduction})
        for batch_dims, between in product(range(4 - depth), ([], [2], [0])):
            indices = sample([3] * batch_dims + between + [depth], np.int64, -3, 2)
            y = np.empty(indices.shape[:-1] + x.shape[batch_dims + depth :], np.float32)
            for place in np.ndindex(indices.shape[:-1]):
                y[place] = x[(*place[:batch_dims], *indices[place])]
            name = label("indices", indices.shape, "batch_dims", batch_dims)
            yield Form("GatherND", name, [x, indices], y, {"batch_dims": batch_dims})
    yield Form("ScatterND", "no_updates", [x, np.zeros((0, 1), np.int64), x[:0]], x)


def _invalid_indices() -> Iterator[Form]:
    x = sample([3, 3])
    for (name, index), (how, give) in product(INVALID.items(), (("fed", ints), ("stored", stored))):
        name = label(name, how)
        # On the last axis, a flat offset made from the index would often still be inside the tensor.
        yield Form("Gather", name, [x, give([0, index])], x, {"axis": 1}, must_fail=True)
        yield Form("GatherElements", name, [x, give([[0, index]])], x, {"axis": 1}, must_fail=True)
        yield Form("GatherND", name, [x, give([[1, index]])], x[0], must_fail=True)
        yield Form("ScatterElements", name, [x, give([[index]]), x[:1, :1]], x, {"axis": 1}, must_fail=True)
        yield Form("ScatterND", name, [x, give([[1, index]]), x[0, :1]], x, must_fail=True)
    yield Form("Gather", "from_nothing", [x[:0], ints([0])], x, must_fail=True)


def _along_time() -> Iterator[Form]:
    x = sample([3, 4, 2])
    for lengths in ([4, 4, 4], [1, 3, 2], [0, 4, 1]):
        y = np.stack([np.concatenate([row[:n][::-1], row[n:]]) for row, n in zip(x, lengths, strict=True)])
        batch_first = {"batch_axis": 0, "time_axis": 1}
        yield Form("ReverseSequence", label("batch_first", lengths), [x, ints(lengths)], y, batch_first)
        yield Form("ReverseSequence", label(lengths), [x.swapaxes(0, 1), ints(lengths)], y.swapaxes(0, 1))
    yield Form("ReverseSequence", "too_long", [x, ints([1, 4, 1, 1])], x, must_fail=True)
    update = sample([3, 2, 2])
    for mode, starts in (("linear", None), ("linear", [0, 2, 1]), ("circular", [3, 6, 1])):
        y = x.copy()
        for row, start in enumerate(starts or [0] * 3):
            y[row, np.arange(start, start + 2) % 4] = update[row]
        inputs = [x, update, None if starts is None else ints(starts)]
        yield Form("TensorScatter", label(mode, starts), inputs, y, {"mode": mode}, opset=24)
