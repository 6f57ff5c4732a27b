"""One thread at a time works in LLVM, and nothing stops it halfway."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opkiln.system import fork, interrupts

_lock = threading.RLock()
fork.never_while_held(_lock)  # or the child would find LLVM's own locks held for ever


@contextmanager
def using_llvm() -> Iterator[None]:
    """llvmlite is not safe from Ctrl-C: it can keep its own lock, free an object twice or lose the signal.

    Its objects have finalizers, so they should also be dropped inside the block.
    """
    with interrupts.deferred(), _lock:
        yield
