"""The three tree operators: each reads its attributes into a `Forest`."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.ml.common import (
    POST_TRANSFORMS,
    best_label,
    both_classes,
    integers_or_strings,
    ml_operator,
    transform,
)
from opkiln.frontends.onnx.operators.ml.forest import (
    AGGREGATES,
    BRANCH_MODES,
    Forest,
    require_within,
    successors,
)
from opkiln.graph import Value, dtypes

_MODE_NUMBERS = {f"BRANCH_{mode}": number for number, mode in enumerate(BRANCH_MODES)}
_LEAF, _MEMBER = -1, len(BRANCH_MODES)


@ml_operator("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Any,
) -> Value:
    scores = _read_listed_nodes(tables, "target").scores(x, n_targets, aggregate_function)
    return transform(_with_base(scores, _floats(tables, "base_values")), post_transform)


@ml_operator("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Value]:
    labels = integers_or_strings(classlabels_int64s, classlabels_strings, "labels")
    forest, base = _read_listed_nodes(tables, "class"), _floats(tables, "base_values")
    if len(labels) == 2 and len(np.unique(forest.vote_targets)) == 1:
        # Exporters of binary classifiers store one score, under either id. It is that of the second class.
        forest.vote_targets = np.zeros_like(forest.vote_targets)
        is_probability = post_transform == "NONE" and bool(forest.vote_weights.min() >= 0)
        scores = both_classes(_with_base(forest.scores(x, 1), base[-1:]), is_probability)
    else:
        scores = _with_base(forest.scores(x, len(labels)), base)
    return [best_label(scores, labels), transform(scores, post_transform)]


def _with_base(scores: Value, base: np.ndarray) -> Value:
    return ops.cast(scores + base if len(base) else scores, dtypes.float32)


def _floats(tables: dict[str, Any], name: str) -> np.ndarray:
    exact = tables.get(f"{name}_as_tensor")
    return np.array(tables.get(name, ()), np.float32) if exact is None else exact.ravel()


def _require_one_length(**columns: Sized) -> None:
    (first, reference), *others = columns.items()
    for name, column in others:
        if len(column) != len(reference):
            raise ModelError(f"{name} has {len(column)} entries, but {first} has {len(reference)}")


def _read_listed_nodes(tables: dict[str, Any], voters: str) -> Forest:
    """The older layout: one list of branches and leaves, each known by its tree's id and its own."""

    def column(name: str) -> np.ndarray:
        if name not in tables:
            raise ModelError(f"attribute {name!r} is missing")
        return np.array(tables[name], np.int64)

    if unknown := set(tables.get("nodes_modes", ())) - {"LEAF", *_MODE_NUMBERS}:
        raise ModelError(f"unknown node mode {min(unknown)!r}")
    modes = np.array([_MODE_NUMBERS.get(mode, _LEAF) for mode in tables.get("nodes_modes", ())], np.int64)
    if not len(modes):
        raise ModelError("there are no trees")
    of_nodes = [
        "nodes_treeids",
        "nodes_nodeids",
        "nodes_featureids",
        "nodes_truenodeids",
        "nodes_falsenodeids",
    ]
    nan_is_true = np.array(tables.get("nodes_missing_value_tracks_true") or np.zeros(len(modes)), bool)
    _require_one_length(
        nodes_modes=modes,
        nodes_values=_floats(tables, "nodes_values"),
        nodes_missing_value_tracks_true=nan_is_true,
        **{name: column(name) for name in of_nodes},
    )
    of_votes = {name: column(name) for name in (f"{voters}_ids", f"{voters}_treeids", f"{voters}_nodeids")}
    _require_one_length(**of_votes, **{f"{voters}_weights": _floats(tables, f"{voters}_weights")})
    is_leaf, is_branch, trees = modes == _LEAF, modes != _LEAF, column("nodes_treeids")
    numbers = np.argsort(np.argsort(is_branch, kind="stable"))  # each node's number, with the leaves first
    keys = (trees << 32) + column("nodes_nodeids")
    order = np.argsort(keys)

    def number_of(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        wanted = (tree_ids << 32) + node_ids
        found = order[np.searchsorted(keys[order], wanted) % len(keys)]
        if (keys[found] != wanted).any():
            raise ModelError("a tree refers to a node that it does not have")
        return numbers[found]

    if_true = number_of(trees[is_branch], column("nodes_truenodeids")[is_branch])
    if_false = number_of(trees[is_branch], column("nodes_falsenodeids")[is_branch])
    voting = number_of(column(f"{voters}_treeids"), column(f"{voters}_nodeids"))
    leaf_count = int(is_leaf.sum())
    at_leaf = voting < leaf_count  # some exporters give weights to branches too
    return Forest(
        roots=numbers[np.unique(trees, return_index=True)[1]],
        leaf_count=leaf_count,
        features=column("nodes_featureids")[is_branch],
        thresholds=_floats(tables, "nodes_values")[is_branch],
        successors=successors(modes[is_branch], if_true, if_false, nan_is_true[is_branch]),
        vote_leaves=voting[at_leaf],
        vote_targets=column(f"{voters}_ids")[at_leaf],
        vote_weights=_floats(tables, f"{voters}_weights")[at_leaf],
    )


@ml_operator("TreeEnsemble")
def tree_ensemble(
    x: Value,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Value:
    leaves, branches = len(leaf_targetids), len(nodes_featureids)
    nodes_modes, nodes_splits, leaf_weights = nodes_modes.ravel(), nodes_splits.ravel(), leaf_weights.ravel()
    _require_one_length(leaf_targetids=leaf_targetids, leaf_weights=leaf_weights)
    _require_one_length(
        nodes_featureids=nodes_featureids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_truenodeids=nodes_truenodeids,
        nodes_modes=nodes_modes,
        nodes_splits=nodes_splits,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or nodes_featureids,
    )
    require_within(np.array(aggregate_function), len(AGGREGATES), "aggregate_function")
    require_within(np.array(post_transform), len(POST_TRANSFORMS), "post_transform")

    def number_of(ids: Sequence[int], are_leaves: Sequence[int]) -> np.ndarray:
        places, is_leaf = np.array(ids, np.int64), np.array(are_leaves, bool)
        require_within(places[is_leaf], leaves, "leaf ids")
        require_within(places[~is_leaf], branches, "node ids")
        return np.where(is_leaf, places, places + leaves)

    is_member = require_within(nodes_modes, _MEMBER + 1, "node modes") == _MEMBER
    forest = Forest(
        roots=number_of(tree_roots, [False] * len(tree_roots)),
        leaf_count=leaves,
        features=np.array(nodes_featureids, np.int64),
        thresholds=nodes_splits.copy(),
        successors=successors(
            np.where(is_member, BRANCH_MODES.index("EQ"), nodes_modes),
            number_of(nodes_truenodeids, nodes_trueleafs),
            number_of(nodes_falsenodeids, nodes_falseleafs),
            nodes_missing_value_tracks_true,
        ),
        vote_leaves=np.arange(leaves),
        vote_targets=np.array(leaf_targetids, np.int64),
        vote_weights=leaf_weights,
    )
    if is_member.any():
        if membership_values is None:
            raise ModelError("attribute 'membership_values' is missing")
        _expand_memberships(forest, np.flatnonzero(is_member), membership_values)
    scores = forest.scores(x, n_targets, AGGREGATES[aggregate_function])
    return ops.cast(transform(scores, POST_TRANSFORMS[post_transform]), x.dtype)


def _expand_memberships(forest: Forest, branches: np.ndarray, values: np.ndarray) -> None:
    """Turn each of these equality tests into a binary search of its set. NaN ends each set in `values`."""
    sets = [np.unique(part[~np.isnan(part)]) for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    if len(sets) < len(branches):
        raise ModelError(f"{len(branches)} nodes test membership, but there are {len(sets)} sets")
    features, thresholds, following = (
        x.tolist() for x in (forest.features, forest.thresholds, forest.successors)
    )

    def search(members: np.ndarray, feature: int, inside: int, outside: int) -> int:
        if not len(members):
            return outside
        middle = len(members) // 2
        below = search(members[:middle], feature, inside, outside)
        above = search(members[middle + 1 :], feature, inside, outside)
        features.append(feature)
        thresholds.append(members[middle])
        following.append([below, inside, above, outside])
        return forest.leaf_count + len(following) - 1

    for branch, members in zip(branches, sets, strict=False):
        outside, inside, _, if_nan = following[branch]
        root = search(members, features[branch], inside, outside)
        following[branch] = [root, root, root, if_nan]
    forest.features, forest.successors = np.array(features), np.array(following)
    forest.thresholds = np.array(thresholds, forest.thresholds.dtype)
