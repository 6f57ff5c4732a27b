"""Runs opkiln and other runtimes (its *peers*) on equal terms, for `check`, `diff` and `bench`.

- `adapters` opens a model in each runtime.
- `worker` is the process in which a runtime runs, so that it can crash or hang without harm.
- `launch` and `timing` measure a runtime. Each measurement has a worker of its own, because a runtime's idle
  threads spin and would steal another's cores, and because import time and peak memory belong to a process.

A measured process imports this package, and would be charged for all that it imports. So `onnx`, the runtimes
and opkiln's compiler are imported only inside the functions that need them.
"""

from opkiln.peers.accuracy import relative_l2
from opkiln.peers.launch import Runtime, measure, require, take_turns
from opkiln.peers.timing import Job, Measurement

__all__ = ["Job", "Measurement", "Runtime", "measure", "relative_l2", "require", "take_turns"]
