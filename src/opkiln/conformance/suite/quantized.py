"""Quantization, integer products and packed codes. Scales are powers of two, so every answer is exact."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored
from opkiln.conformance.suite.windows import WINDOWS, convolve, per_channel

BYTES = np.uint8, np.int8


def forms() -> Iterator[Form]:
    yield from _conversions()
    for left, right in product(BYTES, BYTES):
        yield from _matmuls(left, right)
        yield from _convolutions(left, right)
    for name, ends in {"mixed": [-16, 47.75], "positive": [1, 63.75], "negative": [-63.75, -1]}.items():
        x = np.linspace(ends[0], ends[1], 12, dtype=np.float32).reshape(3, 4)
        scale, zero = np.float32(0.25), np.uint8(-4 * min(ends[0], 0))
        yield Form("DynamicQuantizeLinear", name, [x], (_quantized(x / scale, zero), scale, zero))
    yield from _packing()


def _conversions() -> Iterator[Form]:
    for dtype in *BYTES, np.uint16, np.int16:
        x = np.array([-1e9, -1.25, -0.75, -0.25, 0, 0.25, 0.75, 1.25, 1e9], np.float32)
        scale, zero = np.float32(0.5), dtype(3)
        yield Form(
            "QuantizeLinear", label("ties_and_limits", dtype), [x, scale, zero], _quantized(x / scale, zero)
        )
        x, q = sample([2, 4, 3], low=-99, high=99), _codes([2, 4, 3], dtype)
        for axis, block in (0, None), (-1, None), (1, 2), (2, 2):
            # The shape of the scales: one for each index along the axis, or one for each block.
            shape = list(x.shape) if block else [1] * x.ndim
            shape[axis] = math.ceil(x.shape[axis] / (block or 1))
            scales, zeros = np.exp2(sample(shape, np.int8, -2, 1), dtype=np.float32), sample(shape, dtype)
            step, origin = (
                part.take(np.arange(x.shape[axis]) // (block or 1), axis) for part in (scales, zeros)
            )
            given = [stored(part if block else part.ravel()) for part in (scales, zeros)]
            name, attributes = label(dtype, "axis", axis, "block", block), {"axis": axis, "block_size": block}
            yield Form("QuantizeLinear", name, [x, *given], _quantized(x / step, origin), attributes)
            yield Form(
                "DequantizeLinear", name, [q, *given], (q.astype(np.float32) - origin) * step, attributes
            )
    q = np.array([-(2**31), -1, 0, 2**31 - 1], np.int32)
    yield Form("DequantizeLinear", "int32", [q, np.float32(0.5)], q.astype(np.float32) / 2)


def _matmuls(left: type, right: type) -> Iterator[Form]:
    zero_a, zero_b, scale = left(5), right(3), stored(2**-4, np.float32)
    for shape_a, shape_b in ([3, 37], [37, 5]), ([2, 1, 2, 4], [3, 4, 2]), ([4], [4, 3]), ([0, 4], [4, 3]):
        a, b = _codes(shape_a, left), _codes(shape_b, right)
        y, name = _centred(a, zero_a) @ _centred(b, zero_b), label(left, shape_a, right, shape_b)
        yield Form("MatMulInteger", name, [a, stored(b), stored(zero_a), stored(zero_b)], y)
        inputs = [
            a,
            scale,
            stored(zero_a),
            stored(b),
            scale,
            stored(zero_b),
            stored(4, np.float32),
            stored(zero_a),
        ]
        yield Form("QLinearMatMul", name, inputs, _quantized(y / 2**10, zero_a))
    # Two of these products overflow the 16 bits in which some instructions add them.
    a, b = np.full([2, 64], np.iinfo(left).max, left), np.full([64, 3], np.iinfo(right).max, right)
    yield Form("MatMulInteger", label("extremes", left, right), [a, b], a.astype(np.int32) @ b)


def _convolutions(left: type, right: type) -> Iterator[Form]:
    zero_x, zero_w = left(5), right(3)
    for kind, groups in ("1d_strided_dilated", 1), ("uneven_pads", 2), ("padded", 4), ("3d", 1):
        window = WINDOWS[kind]
        x, w = _codes([2, 4, *window.size], left), _codes([4, 4 // groups, *window.kernel], right)
        y = convolve(_centred(x, zero_x), _centred(w, zero_w), window, groups)
        name, attributes = label(kind, left, right), window.attributes | {"group": groups}
        yield Form("ConvInteger", name, [x, stored(w), stored(zero_x), stored(zero_w)], y, attributes)
        scales, bias = np.array([1, 0.5, 0.25, 2], np.float32), sample([4], np.int32, -9999, 9999)
        real = (y + per_channel(bias, y.ndim)) * per_channel(scales, y.ndim) / 2**10
        parameters = np.float32(0.5), zero_x, w, scales, np.full(4, zero_w), np.float32(2**9), zero_x, bias
        yield Form("QLinearConv", name, [x, *map(stored, parameters)], _quantized(real, zero_x), attributes)


def _packing() -> Iterator[Form]:
    for bits in 1, 3, 4, 8:
        codes = sample([2, 7], np.uint8, 0, 2**bits - 1)
        stream = np.unpackbits(codes[..., None], -1, bits, "little").reshape(2, -1)
        packed = np.packbits(stream, -1, "little")
        yield Form("Pack", label("bits", bits), [codes], packed, {"bits": bits}, opset=29)
        yield Form("Unpack", label("bits", bits), [packed, stored(7)], codes, {"bits": bits}, opset=29)
    scales, weights = np.array([[0.5], [-2]], "<f2"), _codes([2, 32], np.int8)
    nibbles = sample([2, 32], np.uint8, 0, 15)
    layouts = {
        "q8_0": (weights.view(np.uint8), weights),
        "q4_0": (nibbles[:, :16] | nibbles[:, 16:] << 4, nibbles - 8.0),
    }
    for name, (payload, values) in layouts.items():
        blocks, y = np.hstack([scales.view(np.uint8), payload]).ravel(), (values * scales).astype(np.float32)
        attributes = {"format": f"gguf:{name}", "shape": [2, 32], "output_dtype": 1}
        yield Form("DequantizePacked", name, [blocks], y, attributes, opset=29)


def _codes(shape: Sequence[int], dtype: type) -> np.ndarray:
    return sample(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def _centred(codes: np.ndarray, zero: Any) -> np.ndarray:
    return codes.astype(np.int32) - zero


def _quantized(steps: np.ndarray, zero: Any) -> np.ndarray:
    limits = np.iinfo(zero.dtype)
    return (np.rint(steps) + zero).clip(limits.min, limits.max).astype(zero.dtype)
