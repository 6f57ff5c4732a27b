"""Ctrl-C during a step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from opkiln.system import interrupts


@contextmanager
def atomic_step() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, so that weights and counters agree.

    A model's own loop may never end, so Ctrl-C gets through where a loop polls. No state has changed by then.
    """
    with ExitStack() as holding:

        def let_through() -> None:
            holding.close()
            holding.enter_context(interrupts.deferred())

        holding.enter_context(interrupts.deferred())
        with interrupts.watching(let_through):
            yield
