"""The loss over a run: as a self-contained SVG picture, and as one line for a terminal."""

import math
from collections.abc import Iterable, Sequence
from xml.sax.saxutils import escape

import numpy as np

from opkiln.cli.training.history import History

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 64, 692, 68, 348
PALE, BLUE, ORANGE, GRID, INK = "#b4cdea", "#1f63b0", "#d9660b", "#e6e6e6", "#333333"
MAX_POINTS = 600
BLOCKS, PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#@"
SPARKLINE_WIDTH = 40


def sparkline(losses: Sequence[float], encoding: str) -> str:
    blocks = BLOCKS if encoding.lower().startswith("utf") else PLAIN_BLOCKS
    values = _thinned(losses, SPARKLINE_WIDTH)
    levels = (values - values.min()) / (np.ptp(values) or 1) * (len(blocks) - 1)
    return "".join(blocks[round(level)] for level in levels)


def loss_plot(history: History, title: str) -> str:
    places = np.interp(np.arange(len(history.losses)) + 1, history.starts, range(len(history.starts)))
    batches = zip(_thinned(places, MAX_POINTS), _thinned(history.losses, MAX_POINTS), strict=True)
    epochs = list(enumerate(history.epochs, 1))
    validated = [(at, epoch.validation_loss) for at, epoch in epochs if epoch.validation_loss is not None]
    curves = [
        ("each batch", PALE, list(batches)),
        ("training", BLUE, [(at, epoch.loss) for at, epoch in epochs]),
        *([("validation", ORANGE, validated)] if validated else []),
    ]
    values = [value for _, _, points in curves for _, value in points]
    levels = _ticks(min(0, *values), max(values))

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * epoch / len(epochs), 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<text x="{LEFT}" y="26" font-size="16" font-weight="bold">{escape(title)}</text>',
        _text(LEFT, 48, f"Last epoch: {history.epochs[-1]}".replace("  ", ", "), "start"),
        _text(LEFT, BOTTOM + 40, "Epoch", "start"),
    ]
    for level in levels:
        parts += [
            _line([(LEFT, y(level)), (RIGHT, y(level))], GRID, 1),
            _text(LEFT - 8, y(level) + 4, f"{level:g}", "end"),
        ]
    marks = [at for at in _ticks(0, max(len(epochs), 5)) if at <= len(epochs)]
    parts += [_text(x(at), BOTTOM + 20, f"{at:g}", "middle") for at in marks]
    for index, (name, colour, points) in enumerate(curves):
        placed, key = [(x(at), y(loss)) for at, loss in points], RIGHT - 100 * (len(curves) - index)
        parts += [
            _line(placed, colour, 2 if index else 1),
            f'<circle cx="{placed[-1][0]}" cy="{placed[-1][1]}" r="{3 if index else 1}" fill="{colour}"/>',
            _line([(key + 12, BOTTOM + 36), (key + 32, BOTTOM + 36)], colour, 2),
            _text(key + 38, BOTTOM + 40, name, "start"),
        ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _thinned(values: Sequence[float] | np.ndarray, count: int) -> np.ndarray:
    """At most `count` means of neighbours."""
    return np.array([part.mean() for part in np.array_split(np.asarray(values), min(count, len(values)))])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that take in both ends, in about six steps."""
    rough = (high - low or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _line(points: Iterable[tuple[float, float]], colour: str, width: int) -> str:
    path = " ".join(f"{x},{y}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
