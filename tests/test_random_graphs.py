"""Generated code equals `reference` on random graphs with dynamic shapes, and stays inside its arrays.

OPKILN_RANDOM_GRAPHS sets how many, or a range of seeds such as 1000:2000.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from guarded_memory import guarded
from harness import COMPILED, program
from opkiln import InputError
from opkiln.backends.common.scheduling import stores
from opkiln.backends.cpu.lowering import legalize, winograd
from random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("OPKILN_RANDOM_GRAPHS", "150").split(":")))


def outcome(run, arrays):
    try:
        return run(arrays)
    except InputError:  # an index beyond an axis that is short in this call
        return None


def check_graph(seed):
    graph = RandomGraph(seed)
    compiled, reference = (
        program(graph.build, graph.declared, backend) for backend in (COMPILED, "reference")
    )
    for call in range(3):
        expected = outcome(reference, graph.inputs(call))
        with guarded():
            actual = outcome(compiled, graph.inputs(call))
        assert (actual is None) == (expected is None)
        for got, wanted in zip(actual or (), expected or (), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_equals_reference(seed):
    check_graph(seed)


def spoil_winograd(monkeypatch):
    """One coefficient of the filters' transform is 1% off."""

    def transform(tile, right=winograd._filter_transform):
        matrix = right(tile).copy()
        matrix[-1, -1] *= 1.01
        return matrix

    monkeypatch.setattr(winograd, "_filter_transform", transform)


def spoil_attention(monkeypatch):
    """A mask that drops scores keeps them instead."""

    def lay_out(op, *arguments, right=legalize.laid_out_attention):
        adjustments = tuple(name.replace("drop", "keep") for name in op.adjustments)
        return right(replace(op, adjustments=adjustments), *arguments)

    monkeypatch.setattr(legalize, "laid_out_attention", lay_out)


def spoil_fusion(monkeypatch):
    """A subtraction that is fused behind another kernel has its operands swapped."""

    def add(builder, term, *arguments, right=stores._FormulaBuilder.add):
        is_fused = any(isinstance(earlier, stores.Given) for earlier in builder.store.formula)
        if is_fused and isinstance(term, stores.Apply) and term.op.name == "sub":
            term = replace(term, operands=term.operands[::-1])
        return right(builder, term, *arguments)

    monkeypatch.setattr(stores._FormulaBuilder, "add", add)


@pytest.mark.skipif(COMPILED != "cpu", reason="the faults are planted in the CPU back end")
@pytest.mark.parametrize("plant", [spoil_winograd, spoil_attention, spoil_fusion])
def test_a_planted_fault_is_found_within_200_graphs(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for seed in range(200):
            check_graph(seed)
