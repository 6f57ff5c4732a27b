"""Linear models and support vector machines."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ml.common import (
    as_rows,
    best_label,
    both_classes,
    integers_or_strings,
    matrix,
    ml_operator,
    transform,
)
from opkiln.frontends.onnx.operators.ranks import require_rank_at_least
from opkiln.graph import TensorType, Value, current, dtypes
from opkiln.host import matrices


def _affine(x: Value, weights: np.ndarray, offsets: Sequence[float] = ()) -> Value:
    """One column for each row of `weights`, computed in their type."""
    product = ops.matmul(as_rows(x, weights.dtype), ops.constant(weights.T))
    return product + ops.constant(offsets, weights.dtype) if offsets else product


@ml_operator("LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    weights = matrix(coefficients, targets, dtypes.float32, "coefficients")
    return transform(_affine(x, weights, intercepts), post_transform)


@ml_operator("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = integers_or_strings(classlabels_ints, classlabels_strings, "labels")
    require_rank_at_least(x, 1, "the input")
    features = current().guards.fix(x.shape[-1])
    if not features:
        raise ModelError("the input has no features")
    weights = matrix(
        coefficients, len(intercepts) or len(coefficients) // features, dtypes.float32, "coefficients"
    )
    scores = ranked = _affine(x, weights, intercepts)
    if len(weights) == 1 and len(labels) == 2:
        ranked, scores = both_classes(scores, False), both_classes(scores, post_transform == "NONE")
    return [best_label(ranked, labels), transform(scores, post_transform)]


def _kernel(x: Value, vectors: np.ndarray, kind: str, parameters: Sequence[float]) -> Value:
    """`[rows, vectors]`. In float64, since the distances and the later sums subtract nearly equal numbers."""
    if len(parameters) != 3:
        raise ModelError(
            f"kernel_params must hold gamma, coef0 and the degree, not {len(parameters)} numbers"
        )
    gamma, coef0, degree = parameters
    products = _affine(x, vectors)
    match kind:
        case "LINEAR":
            return products
        case "POLY":
            return ops.pow(products * gamma + coef0, degree)
        case "SIGMOID":
            return ops.tanh(products * gamma + coef0)
        case "RBF":
            rows = as_rows(x, vectors.dtype)
            squares = ops.reduce("add", rows * rows, [1], keepdims=True) + np.square(vectors).sum(1)
            return ops.exp((2 * products - squares) * gamma)
    raise ModelError(f"unknown kernel_type {kind!r}")


@ml_operator("SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Value:
    if n_supports:
        vectors = matrix(support_vectors, n_supports, dtypes.float64, "support_vectors")
        x = _kernel(x, vectors, kernel_type, kernel_params)
    score = ops.cast(
        _affine(x, matrix(coefficients, 1, dtypes.float64, "coefficients"), rho[:1]), dtypes.float32
    )
    if one_class:  # 1 for an inlier, -1 for an outlier
        return ops.cast(score > 0, dtypes.float32) * 2 - 1
    return transform(score, post_transform)


@ml_operator("SVMClassifier")
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Value]:
    """Each pair of classes has a contest, and the class that wins the most is chosen."""
    labels = integers_or_strings(classlabels_ints, classlabels_strings, "labels")
    classes = len(labels)
    if not sum(vectors_per_class):
        scores = _affine(x, matrix(coefficients, classes, dtypes.float32, "coefficients"), rho[:1])
        return [best_label(scores, labels), transform(scores, post_transform)]
    if len(vectors_per_class) != classes:
        raise ModelError(f"vectors_per_class must have an entry for each of the {classes} classes")
    vectors = matrix(support_vectors, sum(vectors_per_class), dtypes.float64, "support_vectors")
    weights = _contest_weights(
        matrix(coefficients, classes - 1, dtypes.float64, "coefficients"), vectors_per_class
    )
    scores = ops.cast(_affine(_kernel(x, vectors, kernel_type, kernel_params), weights, rho), dtypes.float32)
    # A one-hot row for each side of each contest. The second side has the vote unless the score is positive.
    first, second = (np.eye(classes, dtype=np.float32)[side] for side in np.triu_indices(classes, 1))
    votes = _affine(ops.cast(scores > 0, dtypes.float32), (first - second).T, second.sum(0).tolist())
    if prob_a:
        wins = ops.sigmoid(-(scores * np.array(prob_a) + np.array(prob_b)))
        result = TensorType(dtypes.float32, (scores.shape[0], classes))
        (scores,) = ops.host(matrices.couple_pairs, wins, types=[result], classes=classes)
    elif classes == 2:
        scores = both_classes(scores, False)
    return [best_label(votes, labels), transform(scores, post_transform)]


def _contest_weights(coefficients: np.ndarray, vectors_per_class: Sequence[int]) -> np.ndarray:
    """`[pairs, vectors]` from LIBSVM's layout, in which a vector has a coefficient for each other class."""
    classes = np.arange(len(vectors_per_class))
    if min(vectors_per_class) < 0 or sum(vectors_per_class) != coefficients.shape[1]:
        raise ModelError(f"vectors_per_class does not fit rows of {coefficients.shape[1]} coefficients")
    owner = np.repeat(classes, vectors_per_class)
    return np.array(
        [
            coefficients[j - 1] * (owner == i) + coefficients[i] * (owner == j)
            for i, j in combinations(classes, 2)
        ]
    )
