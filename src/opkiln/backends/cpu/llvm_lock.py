"""One thread at a time works in LLVM, and nothing stops it halfway."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opkiln.graph import interrupts

_lock = threading.RLock()


@contextmanager
def using_llvm() -> Iterator[None]:
    """llvmlite is not safe from Ctrl-C: it can keep its own lock, free an object twice or lose the signal.

    Its objects have finalizers, so they should also be dropped inside the block.
    """
    with interrupts.deferred(), _lock:
        yield


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


# A fork while another thread is in LLVM would leave the child with LLVM's locks held for ever.
os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_reset_lock
)
