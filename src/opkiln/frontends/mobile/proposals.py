"""The steps of a two-stage detector: proposing regions, refining their boxes, and keeping the best.

Boxes are (left, top, right, bottom). How many are kept depends on the data.
"""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.frontends.mobile.detection import moved_boxes
from opkiln.graph import Value
from opkiln.host import detection
from opkiln.host.boxes import Rule


def ordered(boxes: Value) -> Value:
    """The boxes, with a check that none is inside out."""
    low, high = ops.split(boxes, -1, 2)
    fine = ops.concat([low <= high] * 2, -1)
    return ops.require(boxes, fine, "a box must have left <= right and top <= bottom")


def refine(boxes: Value, offsets: Value, image_sizes: Value) -> Value:
    """Boxes moved by offsets and clipped to images of (height, width). All three broadcast."""
    low, high = ops.split(ordered(boxes), -1, 2)
    limits = ops.concat([ops.flip(image_sizes, -1)] * 2, -1)
    return ops.minimum(ops.relu(moved_boxes((low + high) * 0.5, high - low, offsets)), limits)


@dataclass(frozen=True)
class Proposer:
    strides: tuple[float, float]
    """Pixels for each cell of the scores: down, then across."""
    most_candidates: int | None
    most_proposals: int | None
    iou_threshold: float
    min_size: float

    def propose(self, scores: Value, offsets: Value, anchors: Value, image_sizes: Value) -> list[Value]:
        """Scores, boxes and batch indices, from scores of `[image, row, column, anchor]`."""
        shifts = ops.constant(0, anchors.dtype)
        for axis, direction in ((0, [0, 1, 0, 1]), (1, [1, 0, 1, 0])):
            pixels = ops.cast(ops.iota(scores.shape[1 + axis]), anchors.dtype) * self.strides[axis]
            shifts += ops.along(pixels, axis, 4) * np.array(direction)
        offsets = ops.reshape(offsets, (*scores.shape, 4))
        boxes = refine(anchors + shifts, offsets, ops.unsqueeze(image_sizes, 1, 2, 3))
        scores, boxes = ops.flatten(scores, 1), ops.flatten(boxes, 1, 4)
        (places,) = ops.host(
            detection.propose_regions,
            scores,
            boxes,
            image_sizes,
            most_candidates=self.most_candidates,
            most_proposals=self.most_proposals,
            iou_threshold=self.iou_threshold,
            min_size=self.min_size,
        )
        kept = [ops.take(ops.flatten(x, 0, 2), places) for x in (scores, boxes)]
        return [*kept, places / scores.shape[1]]


def best_boxes(
    scores: Value, boxes: Value, batch_indices: Value, threshold: float, limit: int | None, rule: Rule
) -> list[Value]:
    """At most `limit` objects an image, from scores of `[row, class]` and boxes of `[row, class, 4]`.

    Class 0 is the background. Returns rows, classes and scores: by image, then class, then falling score.
    """
    rows, labels, kept = ops.host(
        detection.best_boxes, scores, boxes, batch_indices, threshold=threshold, limit=limit, rule=rule
    )
    return [rows, ops.reshape(labels, rows.shape), ops.reshape(kept, rows.shape)]
