"""Einsum, as diagonals, sums, transposes and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Dim, Value, dims
from opkiln.ops.checks import require_equal, require_same_type

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or its place from the end of the ellipsis."""

    value: Value
    labels: list[str]

    @property
    def sizes(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arranged(self, labels: Sequence[str]) -> Value:
        return ops.transpose(self.value, [self.labels.index(label) for label in labels])

    def keeping(self, needed: Collection[str]) -> "_Term":
        """Summed over all other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(ops.reduce("add", self.value, axes), [label for label in self.labels if label in needed])


@operator("Einsum", since=12)
def einsum(first: Value, *others: Value, equation: str) -> Value:
    operands = [first, *others]
    require_same_type(*operands)
    labels, output = _parse(equation, [x.rank for x in operands])
    result, *pending = (_diagonal(ops.widen(x), own) for x, own in zip(operands, labels, strict=True))
    while pending:
        # Taking the operand with the most labels in common avoids needless outer products.
        shared = [len(set(term.labels) & set(result.labels)) for term in pending]
        other = pending.pop(shared.index(max(shared)))
        needed = set(output)
        for term in pending:
            needed.update(term.labels)
        result = _contract(result, other, needed)
    return ops.cast(result.keeping(output).arranged(output), first.dtype)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, right])):
        raise ModelError(f"{equation!r} is not an equation")
    if len(terms) != len(ranks):
        raise ModelError(f"{equation!r} has {len(terms)} terms for {len(ranks)} operands")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    labels = list(map(_expand, terms, hidden))
    if list(map(len, labels)) != ranks:
        raise ModelError(f"{equation!r} does not fit operands of ranks {ranks}")
    if not arrow:
        once = [letter for letter, count in Counter(left).items() if letter.isalpha() and count == 1]
        right = "..." + "".join(sorted(once))
    output = _expand(right, max(hidden))
    if len(set(output)) != len(output) or not set(output) <= {label for own in labels for label in own}:
        raise ModelError(f"the result of {equation!r} repeats a letter, or has one that no operand has")
    return labels, output


def _expand(term: str, hidden: int) -> list[str]:
    """A label for each axis. The `hidden` axes that an ellipsis stands for are numbered up to -1."""
    before, ellipsis, after = term.partition("...")
    numbers = [str(place) for place in range(-hidden, 0)] if ellipsis else []
    return [*before, *numbers, *after]


def _diagonal(x: Value, labels: list[str]) -> _Term:
    """With each label only once."""
    for second, label in enumerate(labels):
        first = labels.index(label)
        if first < second:
            size = x.shape[first]
            require_equal(size, x.shape[second], f"the axes labelled {label!r}")
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            squares = ops.flatten(ops.transpose(x, [*rest, first, second]), -2)
            picked = ops.take(squares, ops.iota(size) * (size + 1), -1)
            return _diagonal(picked, [*(labels[axis] for axis in rest), label])
    return _Term(x, labels)


def _contract(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product, summed over the labels that nothing later needs."""
    a, b = a.keeping({*needed, *b.labels}), b.keeping({*needed, *a.labels})
    common = [label for label in a.labels if label in b.labels]
    sizes = a.sizes | b.sizes
    sizes |= {label: ops.broadcast_shapes((a.sizes[label],), (b.sizes[label],))[0] for label in common}
    batch = [label for label in common if label in needed]
    summed = [label for label in common if label not in needed]
    rows = [label for label in a.labels if label not in common]
    columns = [label for label in b.labels if label not in common]

    def matrices(term: _Term, *groups: list[str]) -> Value:
        order = [*batch, *groups[0], *groups[1]]
        shape = [sizes[label] for label in order]
        merged = [dims.product(sizes[label] for label in group) for group in groups]
        return ops.reshape(ops.broadcast_to(term.arranged(order), shape), [*shape[: len(batch)], *merged])

    left, right = matrices(a, rows, summed), matrices(b, summed, columns)
    product = ops.cast(ops.matmul(left, right), left.dtype) if summed else left * right
    labels = [*batch, *rows, *columns]
    return _Term(ops.reshape(product, [sizes[label] for label in labels]), labels)
