"""Sequences: Python lists of arrays, which are opaque to everything but host operators.

Exporters spell chunk, unbind and stack with sequences. So an operator first looks at how its sequence
was made, and takes the tensors from there if it can. The host step then has no reader, and is dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import InputError, ModelError
from opkiln.frontends.onnx.operators.control import Subgraph
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.frontends.onnx.syntax import OnnxGraph
from opkiln.graph import Dim, TensorType, Value, current, dims, dtypes
from opkiln.graph.builder import SMALL
from opkiln.ops.checks import misfit, normalize_axis, require_equal, require_same_type


def opaque(label: str, function: Callable[..., list[Any]], *inputs: Value) -> Value:
    """A host operator whose one result is no tensor."""
    return ops.host(label, function, *inputs, types=[TensorType(dtypes.opaque, ())])[0]


def _pack(*tensors: np.ndarray) -> list[list[np.ndarray]]:
    return [[x.copy() for x in tensors]]  # the list outlives the memory that the plan lent them


@dataclass(frozen=True)
class _Chunks:
    """Cuts a tensor into pieces of one size, except that the last may be smaller."""

    axis: int
    keepdims: bool

    def __call__(self, x: np.ndarray, size: np.ndarray) -> list[list[np.ndarray]]:
        starts = range(0, x.shape[self.axis], int(size))
        pieces = np.split(x, starts[1:], self.axis) if starts else []
        return _pack(*(piece if self.keepdims else piece.squeeze(self.axis) for piece in pieces))

    def count(self, x: Value, size: Value) -> Dim:
        step = ops.dim_of(size)
        return dims.floordiv(x.shape[self.axis] + step - 1, step)

    def piece(self, x: Value, size: Value, index: Dim) -> Value:
        step = ops.dim_of(size)
        left = x.shape[self.axis] - index * step
        piece = ops.narrow(x, self.axis, index * step, step if current().guards.at_most(step, left) else left)
        return piece if self.keepdims else ops.squeeze(piece, self.axis)


@dataclass(frozen=True, eq=False)
class _Appends:
    """Adds a tensor to a listed sequence. Unlike a chain of `_pack`, one of these is linear in its length."""

    elements: list[Value]
    """Shared along the chain. The result holds the first `length` of them."""
    length: int

    def __call__(self, items: list[np.ndarray], item: np.ndarray) -> list[list[np.ndarray]]:
        return [[*items, item.copy()]]


def _maker(sequence: Value) -> object:
    """The host function that makes the sequence."""
    if sequence.dtype != dtypes.opaque:
        raise ModelError(f"expected a sequence, not a tensor of {dtypes.name(sequence.dtype)}")
    return sequence.op.function if isinstance(sequence.op, ops.Host) else None


def _known_length(sequence: Value) -> Dim | None:
    maker = _maker(sequence)
    if isinstance(maker, _Chunks):
        return maker.count(*sequence.inputs)
    return _listed_length(sequence)


def _known_elements(sequence: Value) -> list[Value] | None:
    maker, length = _maker(sequence), _known_length(sequence)
    if isinstance(maker, _Appends):
        return maker.elements[: maker.length]
    if not isinstance(maker, _Chunks):
        return list(sequence.inputs) if maker is _pack else None
    if not isinstance(length, int) or length > SMALL:
        return None
    x, size = sequence.inputs
    return [maker.piece(x, size, index) for index in range(length)]


def _listed_length(sequence: Value) -> int | None:
    """The length of a sequence that was put together from tensors."""
    maker = _maker(sequence)
    if isinstance(maker, _Appends):
        return maker.length
    return len(sequence.inputs) if maker is _pack else None


def _listed_element(sequence: Value, index: int) -> Value:
    maker = _maker(sequence)
    return maker.elements[index] if isinstance(maker, _Appends) else sequence.inputs[index]


def _appended(sequence: Value, tensor: Value, length: int) -> Value:
    require_same_type(_listed_element(sequence, 0), tensor)
    maker = _maker(sequence)
    if isinstance(maker, _Appends) and len(maker.elements) == length:
        elements = maker.elements
    else:
        elements = [_listed_element(sequence, index) for index in range(length)]
    elements.append(tensor)
    return opaque("sequence_insert", _Appends(elements, length + 1), sequence, tensor)


def _few_elements(sequence: Value) -> list[Value] | None:
    """The known elements, if they are few enough to be listed anew at each step of a chain."""
    length = _known_length(sequence)
    return _known_elements(sequence) if isinstance(length, int) and length <= SMALL else None


def _is_known(position: Value) -> bool:
    return ops.known_dims(position) is not None


def _checked(position: int, length: int, past_end: bool = False) -> int:
    if not -length <= position < length + past_end:
        raise InputError(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


@operator("SequenceConstruct")
def sequence_construct(*tensors: Value) -> Value:
    require_same_type(*tensors)
    if tensors and tensors[0].dtype == dtypes.opaque:
        raise ModelError("a sequence can hold only tensors")
    return opaque("sequence", _pack, *tensors)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Value:
    return sequence_construct()


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis = normalize_axis(axis, x.rank)
    if split is not None and split.rank:
        return sequence_construct(*ops.split(x, axis, ops.dims_of(split)))
    size = 1 if split is None else ops.dim_of(split)
    if current().guards.less(size, 1):
        raise misfit(f"the size of a chunk must be positive, not {dims.example(size)}", size)
    return opaque("split", _Chunks(axis, bool(keepdims) or split is not None), x, ops.from_dims(size))


@operator("SequenceLength")
def sequence_length(sequence: Value) -> Value:
    if (length := _known_length(sequence)) is not None:
        return ops.from_dims(length)
    types = [TensorType(dtypes.int64, ())]
    return ops.host("sequence_length", lambda items: [np.int64(len(items))], sequence, types=types)[0]


@operator("SequenceAt")
def sequence_at(sequence: Value, position: Value) -> Value:
    maker = _maker(sequence)
    if (length := _listed_length(sequence)) is not None and _is_known(position):
        return _listed_element(sequence, _checked(ops.int_of(position), length))
    if isinstance(maker, _Chunks):
        x, size = sequence.inputs
        if ops.known_scalar(size) == 1:  # a gather, so the position may change from pass to pass of a loop
            return ops.take(x, ops.reshape(position, [1] * maker.keepdims), maker.axis)
        index, count, guards = ops.dim_of(position), maker.count(x, size), current().guards
        if guards.at_most(-count, index) and guards.less(index, count):
            return maker.piece(x, size, index + count if guards.less(index, 0) else index)

    def pick(items: list[np.ndarray], at: np.ndarray) -> list[np.ndarray]:
        return [items[_checked(at.item(), len(items))]]

    return ops.host("sequence_at", pick, sequence, position)[0]


@operator("SequenceInsert")
def sequence_insert(sequence: Value, tensor: Value, position: Value | None = None) -> Value:
    def inserted(items: list[Any], item: Any, at: int | None) -> list[Any]:
        index = len(items) if at is None else _checked(at, len(items), past_end=True)
        return [*items[:index], item, *items[index:]]

    def insert(items: list[np.ndarray], item: np.ndarray, at: np.ndarray | None = None) -> list[Any]:
        if items and items[0].dtype != item.dtype:
            raise InputError(f"cannot insert {item.dtype} into a sequence of {items[0].dtype}")
        return [inserted(items, item.copy(), None if at is None else at.item())]

    if (position is None or _is_known(position)) and (elements := _few_elements(sequence)) is not None:
        at = None if position is None else ops.int_of(position)
        return sequence_construct(*inserted(elements, tensor, at))
    if position is None and (length := _listed_length(sequence)):
        return _appended(sequence, tensor, length)
    return opaque("sequence_insert", insert, sequence, tensor, *filter(None, [position]))


@operator("SequenceErase")
def sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    def erased(items: list[Any], at: int) -> list[Any]:
        index = _checked(at, len(items))
        return [*items[:index], *items[index + 1 :]]

    position = position or ops.from_dims(-1)
    if (elements := _few_elements(sequence)) is not None and _is_known(position):
        return sequence_construct(*erased(elements, ops.int_of(position)))
    return opaque("sequence_erase", lambda items, at: [erased(items, at.item())], sequence, position)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if (elements := _known_elements(sequence)) is not None:
        return (ops.stack if new_axis else ops.concat)(elements, axis)
    join = np.stack if new_axis else np.concatenate
    return ops.host("concat_sequence", lambda items: [join(items, axis)], sequence)[0]


@operator("SequenceMap")
def sequence_map(first: Value, *others: Value, body: OnnxGraph, node: NodeContext) -> list[Value]:
    """The body gets one element of each sequence, and every other input whole."""
    run, inputs = Subgraph(body, node), [first, *others]
    length = ops.dim_of(sequence_length(first), signed=False)
    for other in others:
        if other.dtype == dtypes.opaque:
            require_equal(ops.dim_of(sequence_length(other)), length, "the length of the sequences")

    def one_pass(
        number: Value, made: list[Value], given: list[Value]
    ) -> tuple[None, list[Value], list[Value]]:
        arguments = [sequence_at(x, number) if x.dtype == dtypes.opaque else x for x in given[: len(inputs)]]
        return None, list(map(sequence_insert, made, run(given[len(inputs) :], arguments))), []

    empty = [sequence_construct() for _ in body.outputs]
    return ops.loop(one_pass, empty, [*inputs, *run.captured], length, empty_results=[])[0]
