"""Variants that change how tensors reach the operator. The values stay, and so does the tolerance."""

import numpy as np

from opkiln.conformance.variants.draft import Draft

FIRST_OPSET_THAT_BROADCASTS = 7
LEAST_RANK_WITH_A_LAYOUT = 3


def all_tensors_as_inputs(draft: Draft) -> Draft | None:
    if not draft.constants:
        return None
    draft.feeds, draft.constants = draft.inputs, {}
    return draft


def weights_as_constants(draft: Draft) -> Draft | None:
    """Only the first input is fed, and the rest are stored, as in real models."""
    weights = list(draft.feeds)[1:]
    for name in weights:
        draft.constants[name] = draft.feeds.pop(name)
    return draft if weights else None


def all_inputs_as_internal(draft: Draft) -> Draft | None:
    """Adds zero to each input. The zero is an input too, so that no optimiser can drop the sum."""
    if draft.opset < FIRST_OPSET_THAT_BROADCASTS:
        return None
    addable = {name: value for name, value in draft.feeds.items() if draft.accepts("Add", value.dtype)}
    for name, value in addable.items():
        draft.feeds[f"{name}_zero"] = np.array(-0.0).astype(value.dtype)  # +0 would turn -0 into +0
        draft.precede(name, value, "Add", f"{name}_zero")
    return draft if addable else None


def channels_last(draft: Draft) -> Draft | None:
    """Inputs and outputs of the first input's rank enter and leave the model with their second axis last."""
    rank = next((value.ndim for value in draft.feeds.values()), 0)
    if rank < LEAST_RANK_WITH_A_LAYOUT:
        return None
    to_last = [0, *range(2, rank), 1]
    to_first = [0, rank - 1, *range(1, rank - 1)]
    count = len(draft.nodes)
    for tensors, wrap, perm in [
        (draft.feeds, draft.precede, to_first),
        (draft.expected, draft.follow, to_last),
    ]:
        for name, value in list(tensors.items()):
            if value.ndim == rank and draft.accepts("Transpose", value.dtype):
                wrap(name, value.transpose(to_last).copy(), "Transpose", perm=perm)
    return draft if len(draft.nodes) > count else None


def dynamic_shapes(draft: Draft) -> Draft | None:
    if any(node.op_type == "StringNormalizer" for node in draft.nodes):
        return None  # the standard's shape inference wants its batch declared as 1
    draft.dynamic = True
    return draft if any(value.ndim for value in draft.feeds.values()) else None
