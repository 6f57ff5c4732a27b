"""Generated code equals `reference` on random graphs with dynamic shapes.

OPKILN_RANDOM_GRAPHS sets how many.
"""

import os

import numpy as np
import pytest

from harness import COMPILED, program
from opkiln import InputError
from random_graphs import RandomGraph


def outcome(run, arrays):
    try:
        return run(arrays)
    except InputError:  # an index beyond an axis that is short in this call
        return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPKILN_RANDOM_GRAPHS", "150"))))
def test_compiled_equals_reference(seed):
    graph = RandomGraph(seed)
    compiled, reference = (
        program(graph.build, graph.declared, backend) for backend in (COMPILED, "reference")
    )
    for call in range(3):
        actual, expected = outcome(compiled, graph.inputs(call)), outcome(reference, graph.inputs(call))
        assert (actual is None) == (expected is None)
        for got, wanted in zip(actual or (), expected or (), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, strict=True)
