"""Capturing CUDA graphs, and choosing when they are destroyed.

Destroying one graph while another is being captured is a CUDA error. Yet a graph can lose its last user at
any moment: to the cycle collector, to another thread, or to a cache that is full. So no user holds a graph
itself. It holds a `Replay`, whose graph is set aside when it goes, and destroyed before the next capture.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_capture_lock = threading.Lock()
_unused: list[Any] = []
_failed: list[Any] = []
"""Never destroyed: a traceback holds each of these too, and could let go of it during a capture."""


class Replay:
    def __init__(self, graph: Any) -> None:
        self._graph = weakref.proxy(graph)
        weakref.finalize(self, _unused.append, graph)

    def __call__(self) -> None:
        self._graph.replay()


def capture(new_graph: Callable[[], Any], launch: Callable[[], None]) -> Replay:
    """Records what `launch` puts on the current stream. `new_graph` is `torch.cuda.CUDAGraph`."""
    with _capture_lock, _collector_paused():
        _unused.clear()
        graph = new_graph()
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except BaseException:
            _failed.append(graph)
            raise
        return Replay(graph)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage may hold graphs of other libraries too."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
