"""MIOpen's own command lines for three networks, at a batch of one."""

import pytest

from harness import shared
from opkiln.conv.driver import trial
from opkiln.conv.driver.sources import read_file

NETWORKS = {"Inception3_v1_FP32_BS128": 130, "Mobilenet_v1_FP32_BS4": 20, "Resnet50_v1_FP16_BS32": 68}


@pytest.mark.parametrize("network", NETWORKS)
def test_every_line_verifies(network, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_TUNING_DB", str(tmp_path / "tuning"))
    source = read_file(shared(f"conv/{network}.txt"), {"batchsize": 1, "iter": 1})
    assert [line for line, _ in source.cases] == list(range(1, NETWORKS[network] + 1))
    for case in dict.fromkeys(case for _, case in source.cases):
        outcome = trial.attempt(case)
        assert outcome.status == "verified", (case.title, case.problem.direction, outcome)
