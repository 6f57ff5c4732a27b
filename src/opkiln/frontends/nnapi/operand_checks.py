"""The rules that an operand must keep by itself."""

import math
from typing import Any

import numpy as np

from opkiln.errors import ModelError
from opkiln.frontends.nnapi.operands import INT, PER_CHANNEL, QUANT8, QUANT16_ASYMM, SCALED
from opkiln.frontends.nnapi.syntax import NnapiOperand
from opkiln.graph import dtypes


def check_quantization(operand: NnapiOperand) -> None:
    kind, scale, zero_point = operand.type, operand.scale, operand.zero_point
    if kind in SCALED:
        if not 0 < scale < np.inf:
            raise ModelError(f"{operand}: a {kind} needs a positive, finite scale, not {scale}")
    elif kind in INT:  # a bias has a scale
        if not 0 <= scale < np.inf:
            raise ModelError(f"{operand}: a {kind} needs a finite scale of 0 or more, not {scale}")
    elif scale != 0:
        raise ModelError(f"{operand}: a {kind} must have scale 0, not {scale}")
    if kind in QUANT8 + QUANT16_ASYMM + INT:
        low, high = dtypes.finite_range(operand.dtype)
        if not low <= zero_point <= high:
            raise ModelError(f"{operand}: a {kind} needs a zero point in {low}..{high}, not {zero_point}")
    elif zero_point != 0:
        raise ModelError(f"{operand}: a {kind} must have zero point 0, not {zero_point}")


def check_channel_scales(operand: NnapiOperand) -> None:
    shape, axis, scales = operand.shape or (), operand.channel_dim, operand.channel_scales
    if operand.type not in PER_CHANNEL:
        raise ModelError(f"{operand}: only a {PER_CHANNEL[0]} has channel scales, not a {operand.type}")
    if not 0 <= axis < len(shape):
        raise ModelError(f"{operand}: channel_dim {axis} is not an axis of shape {operand.spelled_shape}")
    if len(scales) != shape[axis]:
        raise ModelError(
            f"{operand}: {len(scales)} channel scales do not fit axis {axis} of shape {operand.spelled_shape}"
        )
    if not all(0 < scale < np.inf for scale in scales):
        raise ModelError(f"{operand}: channel scales must be positive and finite")


def as_constant(operand: NnapiOperand, value: Any) -> np.ndarray:
    """A read-only copy with the operand's type and shape. A flat list of the right length fits too."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise ModelError(f"{operand}: the value cannot be read as an array: {error}") from error
    if given.dtype.kind not in "biuf":
        raise ModelError(f"{operand}: the value of a {operand.type} must be numbers, not {given.dtype}")
    with np.errstate(all="ignore"):
        array = given.astype(operand.dtype, order="C")
    if not dtypes.is_float(operand.dtype) and (array != given).any():
        raise ModelError(f"{operand}: a {operand.type} cannot hold {given[array != given][0]}")
    extents = [extent or 0 for extent in operand.shape or ()]
    if operand.shape is not None and array.ndim <= 1 and array.size == math.prod(extents):
        array = array.reshape(extents)
    if not operand.admits(array.shape):
        raise ModelError(
            f"{operand}: the value has shape {list(array.shape)}; expected {operand.spelled_shape}"
        )
    array.flags.writeable = False
    return array
