"""The operators of object detectors: suppression, pooling of regions and deformable convolution."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored
from opkiln.conformance.suite.resampling import bilinear


def forms() -> Iterator[Form]:
    yield from _suppression()
    yield from _roi_align()
    yield from _deformable()
    x = sample([2, 3, 6, 8])
    regions = np.array([[1, 0, 0, 7, 5], [0, 2, 1, 5, 4]], np.float32)
    crops = x[1], x[0, :, 1:5, 2:6]
    y = np.stack([crop.reshape(3, 2, crop.shape[1] // 2, 2, -1).max((2, 4)) for crop in crops])
    yield Form("MaxRoiPool", "quarters", [x, regions], y, {"pooled_shape": [2, 2]})


def _suppression() -> Iterator[Form]:
    centres, sizes = sample([2, 8, 2], low=0, high=2), sample([2, 8, 2], low=1, high=3, seed=1)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
    scores = sample([2, 3, 8], low=0, high=1)
    layouts = {
        "corners": corners,
        "flipped": corners[..., [2, 1, 0, 3]],
        "centres": np.concatenate([centres, sizes], -1),
    }
    limits = [(2, 0.3, 0), (2**63 - 1, 0.3, 0.4), (0, 0.5, 0), (8, 0.5, 2)]
    for (layout, boxes), (most, overlap, least) in product(layouts.items(), limits):
        rows = []
        for n, c in np.ndindex(2, 3):
            kept: list[int] = []
            for box in np.argsort(-scores[n, c]):
                overlaps = any(_iou(corners[n, box], corners[n, other]) > overlap for other in kept)
                if scores[n, c, box] > least and not overlaps:
                    kept.append(box)
            rows += [[n, c, box] for box in kept[:most]]
        inputs = [boxes, scores, stored([most]), stored([overlap], np.float32), stored([least], np.float32)]
        y = np.array(rows, np.int64).reshape(-1, 3)
        attributes = {"center_point_box": int(layout == "centres")}
        yield Form("NonMaxSuppression", label(layout, most, overlap, least), inputs, y, attributes)


def _iou(a: np.ndarray, b: np.ndarray) -> float:
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def _roi_align() -> Iterator[Form]:
    x = sample([2, 3, 7, 8])
    regions, images = np.array([[1.5, 2, 12, 10.5], [4, 3, 9, 7]], np.float32), np.array([1, 0])
    for mode, ratio, count in product(["half_pixel", "output_half_pixel"], [0, 2], [2, 0]):
        y = np.zeros([count, 3, 2, 3], np.float32)
        for r, i, j in np.ndindex(count, 2, 3):
            left, top, right, bottom = regions[r] / 2 - (0.5 if mode == "half_pixel" else 0)
            points = product(_bin(top, bottom, 2, i, ratio), _bin(left, right, 3, j, ratio))
            y[r, :, i, j] = np.mean([bilinear(x[images[r]], *point) for point in points], 0)
        attributes = {"coordinate_transformation_mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.5}
        attributes |= {"output_height": 2, "output_width": 3}
        name = label(mode, "ratio", ratio, "regions", count)
        yield Form("RoiAlign", name, [x, regions[:count], images[:count]], y, attributes)


def _bin(start: float, end: float, bins: int, index: int, ratio: int) -> list[float]:
    """The points at which one bin of a region is sampled."""
    width = (end - start) / bins
    count = ratio or math.ceil(width)
    return [start + width * (index + (point + 0.5) / count) for point in range(count)]


def _deformable() -> Iterator[Form]:
    x, w = sample([2, 4, 4, 5], low=-1, high=1), sample([3, 4, 2, 2])
    for groups in 1, 2:
        offsets = sample([2, groups, 2, 2, 2, 3, 4], low=-2, high=2)
        mask = sample([2, groups, 2, 2, 3, 4], low=0, high=1)
        y = np.zeros([2, 3, 3, 4], np.float32)
        for n, group, p, q, i, j in np.ndindex(mask.shape):
            channels = np.split(np.arange(4), groups)[group]
            down, across = offsets[n, group, p, q, :, i, j]
            pixel = bilinear(x[n, channels], i + p + down, j + q + across)
            y[n, :, i, j] += w[:, channels, p, q] @ pixel * mask[n, group, p, q, i, j]
        inputs = [x, w, offsets.reshape(2, -1, 3, 4), None, mask.reshape(2, -1, 3, 4)]
        yield Form("DeformConv", label("offset_groups", groups), inputs, y, {"offset_group": groups})
