"""The loss over a run: as a self-contained SVG picture, and as one line for a terminal."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple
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


class _Curve(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]
    """Pairs of an epoch, which may be a fraction, and a loss."""
    line_width: int = 2
    dot_radius: int = 3
    """Of the dot that marks the last point."""


def loss_plot(history: History, title: str) -> str:
    curves = _curves(history)
    epochs = len(history.epochs)
    losses = [loss for curve in curves for _, loss in curve.points]
    levels = _ticks(min(0, *losses), max(losses))

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * epoch / epochs, 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    elements = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        f'<text x="{LEFT}" y="26" font-size="16" font-weight="bold">{escape(title)}</text>',
        _text(LEFT, 48, f"Last epoch: {history.epochs[-1]}".replace("  ", ", "), "start"),
        _text(LEFT, BOTTOM + 40, "Epoch", "start"),
    ]
    for level in levels:
        elements.append(_line([(LEFT, y(level)), (RIGHT, y(level))], GRID, 1))
        elements.append(_text(LEFT - 8, y(level) + 4, f"{level:g}", "end"))
    for epoch in _ticks(0, max(epochs, 5)):  # a shorter range would get ticks between the epochs
        if epoch <= epochs:
            elements.append(_text(x(epoch), BOTTOM + 20, f"{epoch:g}", "middle"))
    for index, curve in enumerate(curves):
        points = [(x(epoch), y(loss)) for epoch, loss in curve.points]
        last_x, last_y = points[-1]
        legend_x = RIGHT - 100 * (len(curves) - index)
        elements += [
            _line(points, curve.colour, curve.line_width),
            f'<circle cx="{last_x}" cy="{last_y}" r="{curve.dot_radius}" fill="{curve.colour}"/>',
            _line([(legend_x + 12, BOTTOM + 36), (legend_x + 32, BOTTOM + 36)], curve.colour, 2),
            _text(legend_x + 38, BOTTOM + 40, curve.name, "start"),
        ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, *elements, "</svg>\n"])


def _curves(history: History) -> list[_Curve]:
    batch_numbers = np.arange(1, len(history.losses) + 1)
    epoch_of_batch = np.interp(batch_numbers, history.starts, range(len(history.starts)))
    batches = zip(_thinned(epoch_of_batch, MAX_POINTS), _thinned(history.losses, MAX_POINTS), strict=True)
    training: list[tuple[float, float]] = []
    validation: list[tuple[float, float]] = []
    for number, epoch in enumerate(history.epochs, 1):
        training.append((number, epoch.loss))
        if epoch.validation_loss is not None:
            validation.append((number, epoch.validation_loss))
    curves = [
        _Curve("each batch", PALE, list(batches), line_width=1, dot_radius=1),
        _Curve("training", BLUE, training),
    ]
    if validation:
        curves.append(_Curve("validation", ORANGE, validation))
    return curves


def _thinned(values: Sequence[float] | np.ndarray, count: int) -> np.ndarray:
    """Averages neighbouring values, so that at most `count` remain."""
    return np.array([part.mean() for part in np.array_split(np.asarray(values), min(count, len(values)))])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover the range from `low` to `high` in about six steps."""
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
