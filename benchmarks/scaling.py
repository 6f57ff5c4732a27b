"""How opkiln behaves beyond one call: larger batches, many shapes, idleness, and shared cores.

python -m benchmarks.scaling
"""

import multiprocessing
import statistics
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import opkiln
from benchmarks.workloads import WORKLOADS, Feeds, pictures, sentences
from opkiln.system.memory import resident_memory

THREADS = 2
BATCHED: dict[str, Callable[..., Feeds]] = {
    "resnet50": pictures,
    "minilm-1x128": partial(sentences, length=128),
}


def open_session(name: str) -> opkiln.InferenceSession:
    return opkiln.InferenceSession(
        WORKLOADS[name].path(), opkiln.SessionOptions(intra_op_num_threads=THREADS)
    )


def latencies(session: opkiln.InferenceSession, feeds: Feeds, seconds: float) -> list[float]:
    times = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return times


def activation_bytes(name: str, feeds: Feeds) -> int:
    """The arena, the threads' scratch and the results: what the native plan holds after one call."""
    tracemalloc.start(2)
    session = open_session(name)
    results = session.run(None, feeds)
    traces = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.Filter(True, "*/cpu/runtime/frame.py", all_frames=True)]
    )
    tracemalloc.stop()
    del results
    return sum(trace.size for trace in traces.traces)


def ten_times_the_batch(name: str) -> str:
    one, ten = (BATCHED[name](np.random.default_rng(0), batch) for batch in (1, 10))
    session = open_session(name)
    session.run(None, ten)
    turns = [[statistics.median(latencies(session, feeds, 1.5)) for feeds in (one, ten)] for _ in range(3)]
    slower = statistics.median(large / small for small, large in turns)
    larger = activation_bytes(name, ten) / activation_bytes(name, one)
    return f"{name}, batch 10 over batch 1: {slower:.1f}x the time, {larger:.1f}x the activation memory"


def resident_megabytes() -> float:
    resident = resident_memory()
    if resident is None:
        raise opkiln.UnsupportedError("resident memory can be read only on Linux")
    return resident / 1024 / 1000


def a_thousand_shapes() -> str:
    session, rng = open_session("minilm-1x128"), np.random.default_rng(0)
    session.run(None, sentences(rng, 5, 200))
    before = resident_megabytes()
    for batch, length in rng.permutation([(b, n) for b in range(1, 6) for n in range(1, 201)]):
        session.run(None, sentences(rng, batch, length))
    return f"minilm, 1,000 shapes: {before:.0f} MB after the largest, {resident_megabytes():.0f} MB after all"


def idle() -> str:
    session = open_session("minilm-1x128")
    session.run(None, WORKLOADS["minilm-1x128"].feeds())
    start = time.process_time()
    time.sleep(2)
    return f"idle for 2 s after a call: {1000 * (time.process_time() - start):.1f} ms of CPU"


def calls_a_second(name: str, start_at: float) -> float:
    session, feeds = open_session(name), WORKLOADS[name].feeds()
    session.run(None, feeds)
    time.sleep(max(start_at - time.time(), 0))
    return 1 / statistics.mean(latencies(session, feeds, 3))


def shared_cores(name: str) -> str:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def throughput(processes: int) -> float:
            start_at = time.time() + 6  # by then, each has opened its session
            calls = [pool.submit(calls_a_second, name, start_at) for _ in range(processes)]
            return sum(call.result() for call in calls)

        alone = throughput(1)
        together = throughput(2)
    return (
        f"{name}, two processes of {THREADS} threads: together {together / alone:.2f}x the throughput of one"
    )


if __name__ == "__main__":
    for workload in BATCHED:
        print(ten_times_the_batch(workload), flush=True)
    print(a_thousand_shapes(), flush=True)
    print(idle(), flush=True)
    for workload in BATCHED:
        print(shared_cores(workload), flush=True)
