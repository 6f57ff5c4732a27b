"""Convolutions in float8 and wider types, in three directions.

>>> y = opkiln.conv.forward(x, w, padding=1, scale=1 / 16)
>>> dx = opkiln.conv.backward_data(dy, w, x.shape, padding=1)
>>> dw = opkiln.conv.backward_weights(dy, x, w.shape, padding=1, out_dtype="float32")
"""

from opkiln.conv.calls import backward_data, backward_weights, forward, run
from opkiln.conv.problem import Direction, Problem
from opkiln.conv.search import SolverReport, Timing, choose, find, solvers

__all__ = [
    "Direction",
    "Problem",
    "SolverReport",
    "Timing",
    "backward_data",
    "backward_weights",
    "choose",
    "find",
    "forward",
    "run",
    "solvers",
]
