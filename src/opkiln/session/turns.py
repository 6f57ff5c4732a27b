"""Threads that need a plan take turns, so that the first compiles it and the others find it ready.

This only saves work, and safety does not depend on it. A thread therefore stops waiting as soon as the one
ahead begins something that may never end, such as a user's function that is itself waiting for that thread.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from opkiln.system import interrupts

T = TypeVar("T")
_NAP_SECONDS = 0.005


class _Turn:
    def __init__(self) -> None:
        self.under_way = threading.Lock()  # unlike a flag, it is cleared wherever Ctrl-C lands
        self._process = os.getpid()
        self._may_stall = False

    def give_way(self) -> None:
        self._may_stall = True

    def wait_until_done(self) -> None:
        # After a fork, the thread that had this turn no longer exists.
        while self.under_way.locked() and not self._may_stall and self._process == os.getpid():
            interrupts.poll()
            time.sleep(_NAP_SECONDS)


class Turns:
    def __init__(self) -> None:
        self._last = _Turn()

    def take(self, work: Callable[[], T]) -> T:
        turn = _Turn()
        with turn.under_way:
            ahead, self._last = self._last, turn
            ahead.wait_until_done()
            with interrupts.watching(turn.give_way):
                return work()
