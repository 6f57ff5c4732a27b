"""Convolutions: plain, transposed and causal, and Col2Im."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored
from opkiln.conformance.suite.windows import WINDOWS, SlidingWindow, convolve, per_channel, ungrouped

CHANNELS = {"dense": (3, 5, 1), "grouped": (4, 6, 2), "depthwise": (5, 5, 5), "multiplied": (2, 6, 2)}
"""Inputs, outputs and groups."""


def forms() -> Iterator[Form]:
    for (name, window), (kind, channels) in product(WINDOWS.items(), CHANNELS.items()):
        yield _conv(label(name, kind), window, 2, *channels)
        if kind in ("dense", "grouped") and not window.auto_pad:
            yield _transposed(label(name, kind), window, 2, *channels)
    padded = WINDOWS["padded"]
    yield _conv("no_batch", padded, 0, 3, 5, 1)
    yield _conv("many_channels", padded, 1, 33, 35, 1)
    yield _conv("many_channels_depthwise", padded, 1, 35, 35, 35)
    yield _conv("windows_in_the_padding", SlidingWindow([2, 3], [1, 2], pads=[2, 3, 1, 2]), 1, 2, 3, 1)
    yield _transposed("no_batch", padded, 0, 3, 5, 1)
    for mode in "SAME_UPPER", "SAME_LOWER":
        yield _transposed(mode.lower(), SlidingWindow([6, 4], [3, 3], [2, 2], auto_pad=mode), 1, 2, 3, 1)
    x, w = sample([1, 3, 6, 7]), sample([2, 3, 3, 3], low=-1, high=1)
    y = convolve(x, w, SlidingWindow([6, 7], [3, 3]))
    yield Form("Conv", "fed_filter_without_attributes", [x, w], y)
    yield Form("Conv", "unequal_channels", [x[:, :2], w], y, must_fail=True)
    yield from _col2im()
    yield from _causal()


def _conv(name: str, window: SlidingWindow, batch: int, inputs: int, outputs: int, groups: int) -> Form:
    x, bias = sample([batch, inputs, *window.size], low=-1, high=1), sample([outputs])
    w = sample([outputs, inputs // groups, *window.kernel], low=-0.5, high=0.5)
    y = convolve(x, w, window, groups) + per_channel(bias, x.ndim)
    return Form("Conv", name, [x, stored(w), stored(bias)], y, window.attributes | {"group": groups})


def _transposed(name: str, window: SlidingWindow, batch: int, inputs: int, outputs: int, groups: int) -> Form:
    """Runs a convolution's products from output to image, so `window.size` is the size of the output."""
    x, bias = sample([batch, inputs, *window.positions], low=-1, high=1), sample([outputs])
    w = sample([inputs, outputs // groups, *window.kernel], low=-1, high=1)
    dense = ungrouped(w, groups)
    y = np.zeros([batch, outputs, *window.size], np.float32) + per_channel(bias, x.ndim)
    for position, tap, pixel in window.links():
        y[pixel] += x[position] @ dense[tap]
    unreached = (window.size + window.margins.sum(0) - window.reach) % window.steps
    attributes = window.attributes | {"group": groups, "output_padding": unreached.tolist()}
    return Form("ConvTranspose", name, [x, stored(w), stored(bias)], y, attributes)


def _col2im() -> Iterator[Form]:
    for name in "1d_strided_dilated", "uneven_pads", "dilated", "3d":
        window = WINDOWS[name]
        blocks = sample([2, 3, *window.kernel, *window.positions])
        y = np.zeros([2, 3, *window.size], np.float32)
        for position, tap, pixel in window.links():
            y[pixel] += blocks[position][tap]
        inputs = [
            blocks.reshape(2, -1, math.prod(window.positions)),
            stored(window.size),
            stored(window.kernel),
        ]
        yield Form("Col2Im", name, inputs, y, window.attributes | {"kernel_shape": None})


def _causal() -> Iterator[Form]:
    for length, taps, dilation in (5, 3, 1), (1, 4, 1), (4, 3, 2), (3, 1, 1), (0, 3, 1):
        x, w, bias = sample([2, 3, length]), sample([3, 1, taps], seed=1), sample([3])
        past = sample([2, 3, (taps - 1) * dilation], seed=2)
        history = np.concatenate([past, x], 2)
        y = bias[:, None] + sum(w[..., j] * history[..., j * dilation :][..., :length] for j in range(taps))
        name = label("length", length, "taps", taps, "dilation", dilation)
        expected = y, history[..., length:]
        yield Form(
            "CausalConvWithState", name, [x, w, bias, past], expected, {"dilation": dilation}, opset=29
        )
