"""The `ai.onnx.ml` operators: preprocessing, linear models, support vector machines and trees."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import onnx

from opkiln.conformance.cases import Case, DataSet
from opkiln.conformance.suite.control_flow import written
from opkiln.conformance.suite.forms import Form, label, sample, stored

DOMAIN = "ai.onnx.ml"
LABELS = [7, 2**53 + 1, -1]
COMPARISONS = {
    "LEQ": np.less_equal,
    "LT": np.less,
    "GTE": np.greater_equal,
    "GT": np.greater,
    "EQ": np.equal,
    "NEQ": np.not_equal,
}
"""In the order of TreeEnsemble's numbers for them."""


def forms() -> Iterator[Case]:
    for family in _numeric, _categorical, _linear, _trees:
        yield from map(_in_domain, family())
    yield from _maps()


def _in_domain(form: Form) -> Case:
    case = form.case()
    assert isinstance(case.model, bytes)
    model = onnx.load_from_string(case.model)
    model.graph.node[0].domain = DOMAIN
    model.opset_import.add(domain=DOMAIN, version=5 if form.operator == "TreeEnsemble" else 3)
    return replace(case, model=model.SerializeToString())


def _numeric() -> Iterator[Form]:
    x = np.array([[1, -2, 4], [0.5, 3, 0]], np.float32)
    yield Form("ArrayFeatureExtractor", "repeated", [x, stored([2, 0, 2])], x[:, [2, 0, 2]])
    yield Form("Binarizer", "at_the_threshold", [x], (x > 1).astype(np.float32), {"threshold": 1.0})
    yield Form("FeatureVectorizer", "two_inputs", [x, -x], np.hstack([x, -x]), {"inputdimensions": [3, 3]})
    offset, scale = sample([3]), sample([3], seed=1)
    yield Form(
        "Scaler",
        "by_feature",
        [x],
        (x - offset) * scale,
        {"offset": offset.tolist(), "scale": scale.tolist()},
    )
    attributes = {"imputed_value_floats": offset.tolist(), "replaced_value_float": np.nan}
    yield Form("Imputer", "nan", [np.where(x > 1, np.nan, x)], np.where(x > 1, offset, x), attributes)
    for norm, sizes in {"MAX": x.max(1), "L1": abs(x).sum(1), "L2": np.linalg.norm(x, axis=1)}.items():
        yield Form("Normalizer", norm.lower(), [x], x / sizes[:, None], {"norm": norm})


def _categorical() -> Iterator[Form]:
    names = ["a", "é", ""]
    words, numbers = np.array(["é", "?", ""]), np.array([LABELS[1], 2**53, -1])
    table = {"cats_strings": names, "cats_int64s": LABELS}
    yield Form("CategoryMapper", "to_numbers", [words], numbers, {**table, "default_int64": 2**53})
    yield Form("CategoryMapper", "to_strings", [numbers], words, {**table, "default_string": "?"})
    yield Form(
        "LabelEncoder",
        "to_numbers",
        [words],
        numbers,
        {"keys_strings": names, "values_int64s": LABELS, "default_int64": 2**53},
    )
    yield Form(
        "LabelEncoder",
        "to_strings",
        [numbers],
        words,
        {"keys_int64s": LABELS, "values_strings": names, "default_string": "?"},
    )
    y = (words[:, None] == names).astype(np.float32)
    yield Form("OneHotEncoder", "strings", [words], y, {"cats_strings": names})
    yield Form("OneHotEncoder", "large_int64", [numbers], y, {"cats_int64s": LABELS})
    yield Form("OneHotEncoder", "unknown", [words], y, {"cats_strings": names, "zeros": 0}, must_fail=True)


def _linear() -> Iterator[Form]:
    x, w, bias = sample([5, 2], low=-1, high=1), sample([3, 2], low=-1, high=1), sample([3], low=-1, high=1)
    scores = x @ w.T + bias
    model: dict[str, Any] = {"coefficients": w.ravel().tolist(), "intercepts": bias.tolist()}
    yield Form("LinearRegressor", "three_targets", [x], scores, model | {"targets": 3})
    powers = np.exp(scores)
    transforms = {
        "NONE": scores,
        "LOGISTIC": powers / (1 + powers),
        "SOFTMAX": powers / powers.sum(1, keepdims=True),
    }
    for transform, y in transforms.items():
        classifier = model | {"classlabels_ints": LABELS, "post_transform": transform}
        yield Form(
            "LinearClassifier", transform.lower(), [x], (np.take(LABELS, scores.argmax(1)), y), classifier
        )
    kernels = {
        "LINEAR": x @ w.T,
        "POLY": (x @ w.T / 2 + 1) ** 3,
        "SIGMOID": np.tanh(x @ w.T / 2 + 1),
        "RBF": np.exp(-((x[:, None] - w) ** 2).sum(-1) / 2),
    }
    for kernel, similarity in kernels.items():
        machine: dict[str, Any] = {
            "kernel_type": kernel,
            "kernel_params": [0.5, 1.0, 3.0],
            "support_vectors": w.ravel().tolist(),
        }
        attributes = machine | {"coefficients": bias.tolist(), "rho": [0.25], "n_supports": 3}
        yield Form("SVMRegressor", kernel.lower(), [x], similarity @ bias[:, None] + 0.25, attributes)
        # With one support vector a class and these weights, the nearer class wins each one-versus-one vote.
        votes = similarity[:, [0, 0, 1]] - similarity[:, [1, 2, 2]]
        machine |= {"coefficients": [1.0, -1.0, -1.0, 1.0, 1.0, -1.0], "rho": [0.0] * 3}
        machine |= {"vectors_per_class": [1, 1, 1], "classlabels_ints": LABELS}
        yield Form(
            "SVMClassifier", kernel.lower(), [x], (np.take(LABELS, similarity.argmax(1)), votes), machine
        )


def _trees() -> Iterator[Form]:
    """Trees of a single split, which compares the feature with 1."""
    x = np.array([[0], [1], [2], [np.nan]], np.float32)
    for (number, (mode, compare)), missing in product(enumerate(COMPARISONS.items()), [0, 1]):
        if mode == "NEQ" and not missing:
            continue  # NaN is both missing and unequal, and the standard does not say which comes first
        name = label(mode.lower(), "missing", missing)
        yes = np.where(np.isnan(x), missing, compare(x, 1))
        y = np.where(yes, 3, 5).astype(np.float32)
        nodes: dict[str, Any] = {
            "nodes_treeids": [0, 0, 0],
            "nodes_nodeids": [0, 1, 2],
            "nodes_featureids": [0, 0, 0],
            "nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"],
            "nodes_values": [1.0, 0.0, 0.0],
            "nodes_truenodeids": [1, 0, 0],
            "nodes_falsenodeids": [2, 0, 0],
            "nodes_missing_value_tracks_true": [missing, 0, 0],
        }
        leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [3.0, 5.0]}
        targets = {f"target_{key}": value for key, value in leaves.items()}
        yield Form("TreeEnsembleRegressor", name, [x], y, nodes | targets | {"n_targets": 1})
        classes = {f"class_{key}": value for key, value in leaves.items()} | {"class_ids": [1, 2]}
        winners = np.where(yes, 1, 2)
        expected = np.take(LABELS, winners[:, 0]), y * (winners == np.arange(3))
        yield Form(
            "TreeEnsembleClassifier", name, [x], expected, nodes | classes | {"classlabels_int64s": LABELS}
        )
        tree = {
            "n_targets": 1,
            "tree_roots": [0],
            "nodes_featureids": [0],
            "nodes_modes": np.array([number], np.uint8),
            "nodes_splits": np.ones(1, np.float32),
            "nodes_truenodeids": [0],
            "nodes_trueleafs": [1],
            "nodes_falsenodeids": [1],
            "nodes_falseleafs": [1],
            "nodes_missing_value_tracks_true": [missing],
            "leaf_targetids": [0, 0],
            "leaf_weights": np.array([3, 5], np.float32),
        }
        yield Form("TreeEnsemble", name, [x], y, tree)


def _maps() -> Iterator[Case]:
    x = sample([2, 2])
    graph = """(float[2, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, -1]> (x) }"""
    yield written("ZipMap.numbers", graph, [DataSet({"x": x}, {"y": [{7: a, -1: b} for a, b in x]})])
    nodes = {
        "DictVectorizer.unordered": ("DictVectorizer <int64_vocabulary = [2, 1, 0]>", [0.5, 0, 4]),
        "CastMap.sparse": ('CastMap <map_form = "SPARSE", max_map = 3>', [4, 0, 0.5]),
    }
    for name, (node, row) in nodes.items():
        graph = f"(map(int64, float) x) => (float[1, 3] y) {{ y = ai.onnx.ml.{node} (x) }}"
        yield written(name, graph, [DataSet({"x": {2: 0.5, 0: 4.0}}, {"y": np.array([row], np.float32)})])
