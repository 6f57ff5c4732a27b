"""Variants that run the operator in float16 or int32."""

import numpy as np
from onnx import TensorProto

from opkiln.conformance.cases import Tolerance
from opkiln.conformance.variants.draft import Draft
from opkiln.conformance.variants.drift import drift, keeps_other_outputs
from opkiln.conformance.variants.sole_node import EXACT_ON_INTEGERS, SELECTING, SoleNode

FLOAT16_TOLERANCE = Tolerance(5 * 2**-10, 5 * 2**-10)
EXACT = Tolerance(0, 0)
LARGEST_FLOAT16 = float(np.finfo(np.float16).max)
LARGEST_WHOLE_FLOAT32 = 2**24
"""Beyond it, float32 skips integers."""
FIRST_OPSET_OF_NUMBERED_CASTS = 6


def float16(draft: Draft) -> Draft | None:
    sole = _node_for_float16(draft)
    if sole is None:
        return None
    for name, value in sole.inputs.items():
        draft.set_input(name, value.astype(np.float16))
    draft.expected |= {name: value.astype(np.float16) for name, value in sole.outputs.items()}
    draft.tolerance = FLOAT16_TOLERANCE
    return draft


def relaxed(draft: Draft) -> Draft | None:
    """float32 at the model's ends and float16 between them."""
    if draft.opset < FIRST_OPSET_OF_NUMBERED_CASTS:
        return None
    sole = _node_for_float16(draft)
    if sole is None:
        return None
    for name, value in sole.inputs.items():
        draft.precede(name, value, "Cast", to=TensorProto.FLOAT16)
    for name, value in sole.outputs.items():
        draft.follow(name, value, "Cast", to=TensorProto.FLOAT)
    draft.tolerance = FLOAT16_TOLERANCE
    return draft


def int32(draft: Draft) -> Draft | None:
    sole = SoleNode.of(draft, np.float32)
    if not sole or sole.node.op_type not in EXACT_ON_INTEGERS or not sole.allows(np.int32):
        return None
    values = [*sole.inputs.values(), *sole.outputs.values()]
    if sole.float_attributes or not all((np.abs(value) < LARGEST_WHOLE_FLOAT32).all() for value in values):
        return None
    only_selects = sole.node.op_type in SELECTING and not sole.other_outputs
    if not only_selects and any((value != np.rint(value)).any() for value in values):
        return None
    for name, value in sole.inputs.items():
        draft.set_input(name, np.rint(value).astype(np.int32))
    draft.expected |= {name: np.array(np.rint(value), np.int32) for name, value in sole.outputs.items()}
    draft.tolerance = EXACT
    return draft


def _node_for_float16(draft: Draft) -> SoleNode | None:
    """The case's node, if its values fit float16, and rounding them uses at most half the tolerance."""
    sole = SoleNode.of(draft, np.float32)
    if not sole or not sole.allows(np.float16):
        return None
    values = [*sole.inputs.values(), *sole.outputs.values()]
    if any((np.abs(value[np.isfinite(value)]) > LARGEST_FLOAT16).any() for value in values):
        return None
    rounded = {name: value.astype(np.float16) for name, value in sole.inputs.items()}
    if not keeps_other_outputs(sole, rounded):
        return None
    for value in sole.outputs.values():
        sizes = np.where(np.isfinite(value), np.abs(value), 0)
        error = drift(sole, rounded, sizes) + draft.tolerance.allowance(value.dtype, sizes)
        if (error > FLOAT16_TOLERANCE.allowance(value.dtype, sizes) / 2).any():
            return None
    return sole
