"""Pooling over windows and over whole images, and MaxUnpool."""

from collections.abc import Callable, Iterator

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample
from opkiln.conformance.suite.windows import WINDOWS, SlidingWindow

POOLS = WINDOWS | {
    "ceil": SlidingWindow([6, 5], [3, 2], [2, 2], ceil_mode=1),
    "ceil_padded": SlidingWindow([6, 6], [3, 3], [2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    "ceil_drops_last_window": SlidingWindow([5], [2], [2], pads=[1, 1], ceil_mode=1),
}


def forms() -> Iterator[Form]:
    for name, window in POOLS.items():
        yield from _windowed(name, window, 2)
    yield from _windowed("no_batch", POOLS["padded"], 0)
    yield from _maxima()
    for shape in [2, 3, 5], [2, 3, 1, 1], [1, 17, 7, 7], [1, 2, 2, 3, 4], [0, 3, 2, 2]:
        x, axes = sample(shape), tuple(range(2, len(shape)))
        yield Form("GlobalAveragePool", label(shape), [x], x.mean(axes, keepdims=True))
        yield Form("GlobalMaxPool", label(shape), [x], x.max(axes, keepdims=True))
        yield Form(
            "GlobalLpPool", label(shape), [x], np.cbrt((abs(x) ** 3).sum(axes, keepdims=True)), {"p": 3}
        )


def _windowed(name: str, window: SlidingWindow, batch: int) -> Iterator[Form]:
    x, attributes = sample([batch, 3, *window.size]), window.attributes
    yield Form("MaxPool", name, [x], _pool(x, window, np.max), attributes)
    yield Form("AveragePool", name, [x], _pool(x, window, np.mean), attributes)
    yield Form("LpPool", name, [x], np.sqrt(_pool(x * x, window, np.sum)), attributes)
    if window.margins.any():
        y = _pool(x, window, np.sum)
        for position in np.ndindex(*window.positions):
            y[..., *position] /= len(list(window.taps(position, padded=True)))
        yield Form("AveragePool", label(name, "counting_pads"), [x], y, attributes | {"count_include_pad": 1})


def _maxima() -> Iterator[Form]:
    window = POOLS["padded"]
    for dtype, value in (np.int8, -128), (np.uint8, 255), (np.float32, -np.inf):
        x = np.full([1, 1, *window.size], value, dtype)
        x[..., 0, 0] = 1
        yield Form("MaxPool", label("extreme", dtype), [x], _pool(x, window, np.max), window.attributes)
    for name in "1d", "uneven_pads", "dilated", "3d":
        window = POOLS[name]
        x = sample([2, 2, *window.size])
        y = _pool(x, window, np.max)
        places = (y[..., None] == x.ravel()).argmax(-1)  # no value occurs twice
        yield Form("MaxPool", label(name, "indices"), [x], (y, places), window.attributes)
    for window in (
        SlidingWindow([6], [2], [2]),
        SlidingWindow([4, 6], [2, 3], [2, 3]),
        SlidingWindow([2, 4, 2], [2] * 3, [2] * 3),
    ):
        x = sample([2, 2, *window.size])
        y = _pool(x, window, np.max)
        inputs = [y, (y[..., None] == x.ravel()).argmax(-1)]
        yield Form("MaxUnpool", label(window.size), inputs, x * np.isin(x, y), window.attributes)


def _pool(x: np.ndarray, window: SlidingWindow, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    y = np.zeros([*x.shape[:2], *window.positions], x.dtype)
    for position in np.ndindex(*window.positions):
        pixels = [pixel for _, pixel in window.taps(position)]
        y[..., *position] = reduce(x[..., *np.transpose(pixels)], axis=-1)
    return y
