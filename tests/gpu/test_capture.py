"""No CUDA graph is destroyed while another is captured. The graphs here only note what happens to them."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from opkiln.backends.gpu.capture import capture


class Graph:
    def __init__(self, events, name):
        self.note = lambda event: events.append(f"{event} {name}")

    def capture_begin(self, capture_error_mode):
        self.note("begin")

    def capture_end(self):
        self.note("end")

    def replay(self):
        self.note("replay")

    def __del__(self):
        self.note("destroy")


def drop_by_collector(holder):
    cycle = [holder.pop()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def drop_in_another_thread(holder):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(holder.clear).result()


@pytest.mark.parametrize("drop", [list.clear, drop_by_collector, drop_in_another_thread])
def test_a_graph_dropped_during_a_capture_is_destroyed_before_the_next(drop):
    events = []
    holder = [capture(partial(Graph, events, "a"), lambda: None)]
    kept = capture(partial(Graph, events, "b"), partial(drop, holder))
    capture(partial(Graph, events, "c"), lambda: None)
    kept()
    assert events == ["begin a", "end a", "begin b", "end b", "destroy a", "begin c", "end c", "replay b"]


def test_the_collector_rests_during_a_capture():
    enabled = []
    capture(partial(Graph, [], "a"), lambda: enabled.append(gc.isenabled()))
    assert enabled == [False] and gc.isenabled()


def test_a_failed_capture_is_ended_and_spoils_no_other():
    events, errors = [], []
    try:
        capture(partial(Graph, events, "a"), lambda: 1 / 0)
    except ZeroDivisionError as error:
        errors.append(error)
    assert errors and gc.isenabled()
    capture(partial(Graph, events, "b"), errors.clear)
    assert events == ["begin a", "end a", "begin b", "end b"]
