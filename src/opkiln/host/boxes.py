"""Choosing among overlapping boxes (non-maximum suppression), on NumPy arrays, for every format.

A box is a row of four numbers: its low corner, then its high one. The *overlap* of two boxes is the
area that they share over the area that they cover.
"""

from dataclasses import dataclass

import numpy as np

from opkiln.records import record

_CHUNK = 128


class Rule:
    """What choosing a box does to its rivals, the candidates that are left."""

    def apply(self, scores: np.ndarray, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the rivals' scores and their overlaps with the box: their new scores, and which stay."""
        raise NotImplementedError


@record
@dataclass(frozen=True)
class HardRule(Rule):
    """Drops the rivals that overlap by more than the threshold, and changes no score."""

    threshold: float
    drops_equal: bool = False
    """Whether a rival that overlaps by exactly the threshold is dropped too."""

    def stays(self, overlaps: np.ndarray) -> np.ndarray:
        return overlaps < self.threshold if self.drops_equal else overlaps <= self.threshold

    def apply(self, scores: np.ndarray, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores, self.stays(overlaps)


@record
@dataclass(frozen=True)
class SoftRule(Rule):
    """NNAPI's rule: a kernel lowers the rivals' scores, and those that fall below `min_score` are dropped."""

    kernel: str
    """One of "hard", "linear" and "gaussian"."""
    threshold: float
    sigma: float
    min_score: float

    def apply(self, scores: np.ndarray, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.kernel == "gaussian":
            scores = scores * np.exp(-overlaps * overlaps / self.sigma)
        elif self.kernel == "linear":
            scores = np.where(overlaps < self.threshold, scores, scores * (1 - overlaps))
        else:
            scores = np.where(overlaps < self.threshold, scores, 0)
        return scores, scores >= self.min_score


@dataclass(frozen=True)
class DecayRule(Rule):
    """TFLite's rule: scores decay unless `sigma` is 0, and a rival must pass both thresholds to stay."""

    overlap_threshold: float
    score_threshold: float
    sigma: float

    def apply(self, scores: np.ndarray, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.sigma:
            scores = scores * np.exp(-0.5 / self.sigma * overlaps * overlaps)
        return scores, (overlaps < self.overlap_threshold) & (scores > self.score_threshold)


def suppress(
    boxes: np.ndarray, scores: np.ndarray, candidates: np.ndarray, limit: int | None, rule: Rule
) -> tuple[np.ndarray, np.ndarray]:
    """Chooses the best candidate and applies `rule` to the rest, at most `limit` times.

    `candidates` are indices; among equal scores the earlier wins. Returns those chosen, and their scores.
    """
    if isinstance(rule, HardRule):  # the order never changes, so one sort is enough
        ranked = candidates[np.argsort(-scores[candidates], kind="stable")]
        kept = _choose_in_order(boxes, ranked, len(ranked) if limit is None else limit, rule)
        return kept, scores[kept]
    chosen: list[int] = []
    chosen_scores, scores = [], scores[candidates]
    while len(candidates) and (limit is None or len(chosen) < limit):
        order = np.argsort(-scores, kind="stable")
        best, candidates = candidates[order[0]], candidates[order[1:]]
        chosen.append(best)
        chosen_scores.append(scores[order[0]])
        scores, stays = rule.apply(scores[order[1:]], _overlaps(boxes[best], boxes[candidates]))
        candidates, scores = candidates[stays], scores[stays]
    return np.array(chosen, np.int64), np.array(chosen_scores, scores.dtype)


def _choose_in_order(boxes: np.ndarray, ranked: np.ndarray, limit: int, rule: HardRule) -> np.ndarray:
    """Works a chunk at a time, so that candidates beyond those needed are never looked at."""
    chosen: list[int] = []
    for start in range(0, len(ranked), _CHUNK):
        if len(chosen) >= limit:
            break
        chunk = ranked[start : start + _CHUNK]
        chunk = chunk[rule.stays(_overlaps(boxes[chosen, None], boxes[chunk])).all(axis=0)]
        compatible = rule.stays(_overlaps(boxes[chunk, None], boxes[chunk]))
        alive = np.ones(len(chunk), bool)
        for position, candidate in enumerate(chunk.tolist()):
            if alive[position]:
                chosen.append(candidate)
                alive &= compatible[position]
    return np.array(chosen[: max(limit, 0)], np.int64)


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The leading axes broadcast."""

    def shared_length(axis: int) -> np.ndarray:
        low = np.maximum(box[..., axis], others[..., axis])
        high = np.minimum(box[..., axis + 2], others[..., axis + 2])
        return np.maximum(high - low, 0)

    shared = shared_length(0) * shared_length(1)
    ratios = shared / (_area(box) + _area(others) - shared)
    return np.where(np.isnan(ratios), 0, ratios)  # boxes without an area overlap nothing


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
