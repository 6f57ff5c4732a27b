"""Checks a runtime, ours or another's, against test cases with known answers.

`formats` reads cases, an `Adapter` makes a runtime run one, and `run_cases` gives each a `Result`:

>>> results = list(run_cases(read_cases(["tests/data"]), find_adapter("cpu")))
"""

from opkiln.conformance.cases import Case, DataSet, Result, Status, Tolerance
from opkiln.conformance.formats import read_cases
from opkiln.conformance.runner import run_cases
from opkiln.conformance.skips import SkipList
from opkiln.peers.adapters.base import Adapter
from opkiln.peers.adapters.registry import find_adapter

__all__ = [
    "Adapter",
    "Case",
    "DataSet",
    "Result",
    "SkipList",
    "Status",
    "Tolerance",
    "find_adapter",
    "read_cases",
    "run_cases",
]
