import numpy as np
import pytest

from opkiln.host.boxes import DecayRule, HardRule, suppress


@pytest.mark.parametrize("limit", [None, 0, 7, 200])
def test_suppressing_in_chunks_chooses_as_one_box_at_a_time_does(limit):
    rng = np.random.default_rng(0)
    corners = rng.random((700, 2), np.float32)
    boxes, scores = np.hstack([corners, corners + 0.08]), rng.integers(0, 50, 700).astype(np.float32)
    chunked, _ = suppress(boxes, scores, np.arange(700), limit, HardRule(0.3, drops_equal=True))
    plain, _ = suppress(boxes, scores, np.arange(700), limit, DecayRule(0.3, -np.inf, sigma=0))
    assert chunked.tolist() == plain.tolist()
