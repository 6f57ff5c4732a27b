"""How a running call is told to stop, and how Ctrl-C is kept from doing harm or getting lost."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from types import FrameType
from typing import Any, TypeVar

_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGALRM", "SIGINT") if hasattr(signal, name)]
"""Those whose handlers commonly raise: Ctrl-C, a request to exit, and a time limit."""

_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())

Handler = Callable[[int, FrameType | None], Any]
T = TypeVar("T")


def in_own_context(work: Callable[[], T]) -> T:
    """Context variables that `work` sets end with it, even if Ctrl-C skips the code that resets them."""
    return copy_context().run(work)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # after Ctrl-C this may run late, when its context has ended
            variable.reset(token)


def watching(check: Callable[[], None]) -> AbstractContextManager[None]:
    """Have `poll` call `check`, which stops the call by raising."""
    return setting(_checks, (*_checks.get(), check))


def poll() -> None:
    """Called ahead of work that may take any time: more passes of a loop, or a user's function."""
    for check in _checks.get():
        check()


@contextmanager
def deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, for short work that must not stop half done."""
    postponed: list[Callable[[], Any]] = []
    is_open = True

    def postpone(handler: Handler, number: int, frame: FrameType | None) -> None:
        if is_open:
            postponed.append(partial(handler, number, frame))
        else:  # another signal has cut the restoring of handlers short
            signal.signal(number, handler)
            handler(number, frame)

    try:
        with _intercepted(_SIGNALS, postpone):
            yield
    finally:
        is_open = False
        while postponed:
            postponed.pop(0)()


@contextmanager
def never_lost() -> Iterator[None]:
    """Raises Ctrl-C again if it was swallowed in the block, at the next `poll` or at the block's end.

    Python drops an exception that lands in a finalizer, and the collector may run one at any point.
    """
    raised: list[KeyboardInterrupt] = []

    def remember(handler: Handler, number: int, frame: FrameType | None) -> None:
        signal.signal(number, handler)  # now, since what it raises may land in the code that would do this
        try:
            handler(number, frame)
        except KeyboardInterrupt as interruption:
            raised.append(interruption)
            raise

    def raise_again() -> None:
        if raised:
            raise raised.pop()

    try:
        with _intercepted([signal.SIGINT], remember), watching(raise_again):
            yield
    finally:
        raise_again()


@contextmanager
def _intercepted(
    signals: list[signal.Signals], interceptor: Callable[[Handler, int, FrameType | None], None]
) -> Iterator[None]:
    """Sends signals to `interceptor`, along with the handler that would have had them."""
    replaced: list[tuple[signal.Signals, Handler, Handler]] = []
    try:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in signals:
                if callable(handler := signal.getsignal(number)):
                    stand_in = partial(interceptor, handler)
                    replaced.append((number, handler, stand_in))
                    signal.signal(number, stand_in)
        yield
    finally:
        for number, original, installed in replaced:
            if signal.getsignal(number) is installed:  # a handler that the block has set stays
                signal.signal(number, original)
