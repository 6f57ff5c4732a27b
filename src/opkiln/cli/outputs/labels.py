"""Names a classifier's best scores from a file with one label a line."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.cli.display import format_shape, print_line, print_table
from opkiln.cli.outputs.tensors import flatten
from opkiln.cli.quantization import Quantization
from opkiln.errors import InputError

MAX_ROWS_SHOWN = 16
_NO_LABEL = re.compile(r"|#\s.*|Total\b[\W\d]*")
"""A blank line, a comment or a row of totals."""
_FIRST_LINE_TO_DROP = re.compile(r"background|dummy|unlabel|\?\?\?|label|class|name", re.IGNORECASE)
"""The usual names of a background class, and of a column."""


def read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read labels from {path}: {error}") from error
    lines = [line.strip() for line in text.rstrip().split("\n")]
    if all(map(_NO_LABEL.fullmatch, lines)):
        raise InputError(f"{path} holds no labels; expected one a line")
    return lines


def print_top_classes(
    outputs: Mapping[str, Any], labels: list[str], top: int, quantized: Mapping[str, Quantization]
) -> None:
    name, batch, labels = _find_scores(outputs, labels)
    for index, scores in enumerate(batch[:MAX_ROWS_SHOWN]):
        if len(batch) > 1:
            print_line(f"Item {index}", style="bold")
        _print_ranking(scores, labels, top, quantized.get(name))
    if len(batch) > MAX_ROWS_SHOWN:
        print_line(f"... and {len(batch) - MAX_ROWS_SHOWN} more items; --output saves them all")


def _find_scores(outputs: Mapping[str, Any], labels: list[str]) -> tuple[str, np.ndarray, list[str]]:
    """The first output that the labels fit: its name, its scores as [item, class], and their labels."""
    tidy = [label for label in labels if not _NO_LABEL.fullmatch(label)]
    # The whole file is tried first, since a vocabulary can hold a blank or a "#". The others follow because
    # ImageNet's label files and models each come with and without a background class at the front.
    shortened = tidy[1:], labels[1:]
    candidates = (labels, tidy, *shortened, ["background", *tidy], ["background", *labels])
    tensors = dict(flatten(outputs))
    for candidate in candidates:
        for name, scores in tensors.items():
            if not candidate or scores.dtype.kind in "SUc" or _class_count(scores) != len(candidate):
                continue
            drops_a_label = candidate != tidy and candidate in shortened
            if drops_a_label and not _FIRST_LINE_TO_DROP.search(tidy[0]):
                warnings.warn(f"there is one label too many, so {tidy[0]!r} is left out", stacklevel=1)
            return name, scores.reshape(-1, len(candidate)), candidate
    shapes = ", ".join(f"{name!r} {format_shape(array.shape)}" for name, array in tensors.items())
    raise InputError(f"there are {len(labels)} labels, but no output has that many classes: {shapes}")


def _class_count(scores: np.ndarray) -> int:
    """The last size that is not 1, since a convolutional head gives [batch, classes, 1, 1]."""
    return next((size for size in reversed(scores.shape) if size != 1), 1)


def _print_ranking(
    scores: np.ndarray, labels: list[str], top: int, quantization: Quantization | None
) -> None:
    values = quantization.decode(scores) if quantization else scores.astype(np.float64)
    if scores.dtype.kind in "biu" and not quantization:
        measure, shown = "Score", [f"{value:.0f}" for value in values]
    else:
        # Rounded to 8 bits, a distribution may no longer add up to 1.
        is_distribution = quantization and quantization.holds_probabilities(scores.dtype)
        chances = values if is_distribution else _probabilities(values)
        measure, shown = "Probability", [f"{value:.1%}" for value in chances]
    best = np.argsort(-values, kind="stable")[:top]
    rows = [(labels[index], str(index), shown[index]) for index in best]
    print_table(("Label", "Class", measure), rows, numeric=("Class", measure))


def _probabilities(scores: np.ndarray) -> np.ndarray:
    """Scores that are a distribution already are kept. Others are taken for logits."""
    if scores.min() >= 0 and abs(scores.sum() - 1) < 0.01:
        return scores
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max())
    return weights / weights.sum()
