"""A classifier's labels: whether they fit its output, and how many it gets right."""

import numpy as np

from opkiln.cli.display import format_shape
from opkiln.cli.training.datasets import TrainingData
from opkiln.errors import InputError
from opkiln.losses import NLL


def count_classes(data: TrainingData, scores: np.ndarray) -> int:
    """How many the model has, by its scores for one batch. Refuses labels beyond them."""
    count, labels = scores.shape[_class_axis(scores, data.targets)], data.targets
    if len(data.classes) > count:
        raise InputError(f"the data has {len(data.classes)} classes, but the model has only {count} outputs")
    if labels.dtype.kind != "f":
        wrong = np.argwhere(((labels < 0) | (labels >= count)) & (labels != NLL.ignore_index))
        if len(wrong):
            raise InputError(
                f"label {labels[tuple(wrong[0])]} of example {wrong[0][0]} is out of range: "
                f"the model has {count} classes, 0 to {count - 1}"
            )
    return count


def hits(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each label that counts, whether it has the best score."""
    axis = _class_axis(scores, targets)
    labels = (targets.argmax(axis) if targets.dtype.kind == "f" else targets).ravel()
    return (scores.argmax(axis).ravel() == labels)[labels != NLL.ignore_index]


def _class_axis(scores: np.ndarray, targets: np.ndarray) -> int:
    """As the loss reads it: 1, or the last if only that fits."""
    sizes, given = scores.shape[1:], targets.shape[1:]
    for axis in (0, len(sizes) - 1) if sizes else ():
        before, after = sizes[:axis], sizes[axis + 1 :]
        if given in ([sizes] if targets.dtype.kind == "f" else [before + after, (*before, 1, *after)]):
            return axis + 1
    raise InputError(
        f"the target is {targets.dtype} {format_shape(targets.shape)}, and the output "
        f"{format_shape(['batch', *sizes])}: expected integer labels, a probability for each class, "
        "or another --loss"
    )
