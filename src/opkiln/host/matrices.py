"""Computations on a small matrix for each item of a batch."""

import numpy as np

from opkiln.host.registry import host_operator


@host_operator
def det(matrices: np.ndarray) -> list[np.ndarray]:
    return [np.linalg.det(matrices.astype(np.float64)).astype(matrices.dtype)]


@host_operator
def couple_pairs(wins: np.ndarray, *, classes: int) -> list[np.ndarray]:
    """Class probabilities from pairwise ones: the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp one coordinate at a time. Each row stops at LIBSVM's tolerance, which is loose
    enough that converging further would give visibly different results.
    """
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(wins), classes, classes))
    beats[:, first, second] = np.clip(wins, 1e-7, 1 - 1e-7)
    beats[:, second, first] = 1 - beats[:, first, second]
    q = np.eye(classes) * np.square(beats).sum(1, keepdims=True) - beats * beats.swapaxes(1, 2)
    p = np.full((len(wins), classes), 1 / classes)

    def excess() -> np.ndarray:
        gradient = np.einsum("nij,nj->ni", q, p)
        return gradient - (p * gradient).sum(1, keepdims=True)

    for _ in range(100):
        unsettled = np.abs(excess()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for i in range(classes):
            p[:, i] -= unsettled * excess()[:, i] / q[:, i, i]
            p /= p.sum(1, keepdims=True)
    return [p.astype(np.float32)]
