"""The last step of a single-shot detector: from anchors, offsets and class scores to a list of objects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.graph import TensorType, Value, current, dtypes
from opkiln.host import detection
from opkiln.host.detection import Detector
from opkiln.ops.checks import require_shape, spell


class Detections(NamedTuple):
    """A fixed number of rows for each image. Those beyond its count are zero."""

    boxes: Value
    labels: Value
    scores: Value
    counts: Value

    def padded(self, rows: int, group: int | None = None) -> "Detections":
        """With zeros added, so that every `group` rows become `rows`. By default, all rows are one group."""

        def pad(x: Value) -> Value:
            size = group or x.shape[1]
            x = ops.reshape(x, (x.shape[0], x.shape[1] // size, size, *x.shape[2:]))
            after = [0, 0, rows - size, 0][: x.rank]
            return ops.flatten(ops.pad(x, [0] * x.rank, after), 1, 3)

        return Detections(pad(self.boxes), pad(self.labels), pad(self.scores), self.counts)


def moved_boxes(centres: Value, sizes: Value, offsets: Value) -> Value:
    """Corners. Offsets are two shifts, in units of the sizes, and the logarithms of two growth factors."""
    shifts, growth = ops.split(offsets, -1, 2)
    centres, halves = centres + shifts * sizes, ops.exp(growth) * sizes * 0.5
    return ops.concat([centres - halves, centres + halves], -1)


def decode_boxes(offsets: Value, anchors: Value, scales: Sequence[float]) -> Value:
    """Anchors, the offsets' first four columns and their scales are all in the order y, x, height, width."""
    if offsets.rank != 3 or current().guards.less(offsets.shape[2], 4):
        raise ModelError(f"the box offsets have shape {spell(offsets.shape)}; expected [batch, anchors, 4+]")
    require_shape(anchors, (offsets.shape[1], 4), "the tensor of anchors")
    if not all(scale > 0 for scale in scales):
        raise ModelError(f"the scales of the box offsets must be positive, not {list(scales)}")
    centres, sizes = ops.split(anchors, -1, 2)
    return moved_boxes(centres, sizes, ops.narrow(offsets, -1, 0, 4) / np.array(scales))


def detect_by_class(detector: Detector, boxes: Value, scores: Value, per_class: int) -> Detections:
    """Boxes compete within each class. An image gets `max_detections` rows."""
    types = _result_types(boxes, scores, detector.max_detections)
    results = ops.host(
        detection.detect_by_class,
        boxes,
        scores,
        types=types,
        label="detect",
        detector=detector,
        per_class=per_class,
    )
    return Detections(*results)


def detect_by_box(detector: Detector, boxes: Value, scores: Value, per_box: int) -> Detections:
    """All boxes compete, by their best scores. Each has a row for each of its `per_box` best classes."""
    types = _result_types(boxes, scores, detector.max_detections * per_box)
    results = ops.host(
        detection.detect_by_box,
        boxes,
        scores,
        types=types,
        label="detect",
        detector=detector,
        per_box=per_box,
    )
    return Detections(*results)


def _result_types(boxes: Value, scores: Value, length: int) -> list[TensorType]:
    """Scores are `[image, anchor, class]`, without a background class."""
    require_shape(scores, (*boxes.shape[:2], scores.shape[-1]), "the tensor of scores")
    images = boxes.shape[0]
    return [
        TensorType(boxes.dtype, (images, length, 4)),
        TensorType(dtypes.int32, (images, length)),
        TensorType(scores.dtype, (images, length)),
        TensorType(dtypes.int32, (images,)),
    ]
