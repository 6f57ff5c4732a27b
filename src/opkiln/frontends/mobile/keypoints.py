"""Where a heatmap peaks, to a fraction of a cell."""

from opkiln import ops
from opkiln.graph import TensorType, Value
from opkiln.host import images


def heatmap_peaks(heatmaps: Value, flatness: float) -> list[Value]:
    """From `[box, size, size, keypoint]`: each peak's height, and its (x, y) as shares of the size.

    A peak stays on its cell where the curvature there is zero, within `flatness`.
    """
    shape = (heatmaps.shape[0], heatmaps.shape[3])
    types = [TensorType(heatmaps.dtype, shape), TensorType(heatmaps.dtype, (*shape, 2))]
    return ops.host(images.heatmap_peaks, ops.move_axis(heatmaps, 3, 1), types=types, flatness=flatness)
