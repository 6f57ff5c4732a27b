"""The built-in suite itself: complete, well formed and repeatable. `make conformance` runs all of it."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

import opkiln.frontends.onnx.operators  # noqa: F401  (fills the registry)
from opkiln.conformance import suite
from opkiln.conformance.cases import Status
from opkiln.conformance.runner import judge
from opkiln.conformance.suite.forms import Form, sample, stored
from opkiln.frontends.onnx.registry import OPERATORS
from opkiln.peers.adapters.own import OpkilnAdapter

MISINFERRED = re.compile(r"MeanVarianceNormalization.axes_default|Pool.ceil_drops_last_window")
"""ONNX's shape inference loses the default axes, and before opset 22 counts a window that is all padding."""


@pytest.fixture(scope="module")
def cases():
    return suite.cases()


def test_every_operator_has_a_case(cases):
    covered = {node.op_type for case in cases for node in onnx.load_from_string(case.model).graph.node}
    assert sorted({name for domain, name in OPERATORS if not domain} - covered) == []


def test_names_are_distinct_and_fit_a_skip_list(cases):
    uses = Counter(case.name for case in cases)
    assert [name for name, count in uses.items() if count > 1 or not re.fullmatch(r"\w+\.\w+", name)] == []


def test_models_are_valid_onnx(cases):
    for case in cases:
        operator = case.name.partition(".")[0]
        opset = onnx.load_from_string(case.model).opset_import[0].version
        if not case.must_fail and opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(operator):
            onnx.checker.check_model(case.model, full_check=not MISINFERRED.search(case.name))


def test_samples_do_not_change_between_runs():
    np.testing.assert_array_equal(sample([6], np.int64), [0, 4, -3, -1, 0, -4])


def test_stored_inputs_are_not_fed():
    case = Form("Clip", "upper", [sample([2]), None, stored(1, np.float32)], sample([2])).case()
    graph = onnx.load_from_string(case.model).graph
    assert list(graph.node[0].input) == ["x0", "", "x2"]
    assert [tensor.name for tensor in graph.initializer] == ["x2"]
    assert list(case.data_sets[0].feeds) == ["x0"]


def test_a_case_of_each_operator_passes(cases):
    adapter = OpkilnAdapter("reference")
    lasts = {case.name.partition(".")[0]: case for case in cases}
    verdicts = {case.name: judge(case, adapter) for case in lasts.values()}
    assert {name: verdict for name, verdict in verdicts.items() if verdict[0] != Status.PASS} == {}
