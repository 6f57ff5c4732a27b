"""Keeping state consistent across `fork`, after which only the forking thread exists."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress


def in_every_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def never_while_held(lock: threading.RLock) -> None:
    """A fork waits for the lock, so that no child starts in the middle of what it protects."""

    def release() -> None:
        with suppress(RuntimeError):  # a fork that was waiting before this was registered never took it
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
