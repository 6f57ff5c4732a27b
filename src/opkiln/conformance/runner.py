"""Runs cases in worker processes, so that a crash or a hang is one case's result and the run goes on."""

import multiprocessing
import signal
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from opkiln.conformance.adapters.base import Adapter, Call
from opkiln.conformance.cases import Case, Result, Status
from opkiln.conformance.compare import first_difference
from opkiln.conformance.nnapi_recipe import NnapiRecipe
from opkiln.errors import OpkilnError, ResourceError, UnsupportedError

DEFAULT_TIMEOUT = 120.0


def run_cases(
    cases: Iterable[Case], adapter: Adapter, jobs: int = 1, timeout: float = DEFAULT_TIMEOUT
) -> Generator[Result, None, None]:
    """Each case's result, as it finishes. `timeout` is in seconds for one case."""
    waiting = deque(cases)
    workers: list[_Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_Worker(adapter, waiting.popleft(), timeout))
            wait([worker.connection for worker in workers], min(worker.time_left() for worker in workers))
            for worker in list(workers):
                if result := worker.poll():
                    if waiting and worker.is_alive():
                        worker.begin(waiting.popleft())
                    else:
                        workers.remove(worker)
                        worker.stop()
                    yield result
    finally:
        for worker in workers:
            worker.stop()


def judge(case: Case, adapter: Adapter) -> tuple[Status, str]:
    """Runs a case in this process, and gives its status and the reason."""
    try:
        call = _load(case, adapter)
        case = case.complete(case) if case.complete else case
        for index, data in enumerate(case.data_sets):
            outputs = call(list(data.expected), data.feeds)
            if case.must_fail:
                return Status.FAIL, "ran without the expected error"
            place = f"data set {index}, " if len(case.data_sets) > 1 else ""
            labels = (f"{place}output {name!r}" for name in data.expected)
            pairs = zip(labels, outputs, data.expected.values(), strict=True)
            if reason := first_difference(pairs, case.tolerance):
                return Status.FAIL, reason
    except Exception as error:
        message = str(error) if isinstance(error, OpkilnError) else f"{type(error).__name__}: {error}"
        if isinstance(error, UnsupportedError) or adapter.is_unsupported(error):
            return Status.UNSUPPORTED, " ".join(message.split())
        if not (case.must_fail and adapter.is_refusal(error)):
            return Status.FAIL, " ".join(message.split())
    return Status.PASS, ""


def _load(case: Case, adapter: Adapter) -> Call:
    if isinstance(case.model, NnapiRecipe):
        return adapter.load_nnapi(case.model)
    if isinstance(case.model, Path) and case.is_tflite:
        return adapter.load_tflite(case.model)
    return adapter.load(case.model)


class _Worker:
    """A process that works on one case at a time. Its clock starts once it has reported in."""

    STARTUP_SECONDS = 300.0

    def __init__(self, adapter: Adapter, first_case: Case, timeout: float) -> None:
        # Not fork: the parent has threads, and a fresh process inherits no runtime's state.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, adapter))
        self._process.start()
        theirs.close()
        self._case, self._timeout = first_case, timeout
        self._ready = False
        self._began = time.monotonic()

    def begin(self, case: Case) -> None:
        self._case, self._began = case, time.monotonic()
        with suppress(ConnectionError):  # `poll` reports a death
            self.connection.send(case)

    def time_left(self) -> float:
        limit = self._timeout if self._ready else self.STARTUP_SECONDS
        return max(0.0, self._began + limit - time.monotonic())

    def poll(self) -> Result | None:
        """The result of the case in hand, once it has one."""
        if not self.connection.poll():
            return None if self.time_left() else self._lose(Status.TIMEOUT)
        try:
            verdict = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(self.time_left())
            return self._lose(Status.CRASH)
        if self._ready:
            return self._result(*verdict)
        self._ready = True
        self.begin(self._case)
        return None

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _lose(self, status: Status) -> Result:
        self.stop()
        if not self._ready:
            raise ResourceError("a worker process could not start")
        if status == Status.TIMEOUT:
            return self._result(status, f"no result after {self._timeout:g} s")
        code = self._process.exitcode or 0
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return self._result(status, f"the process ended with {ending}")

    def _result(self, status: Status, reason: str) -> Result:
        return Result(self._case.name, status, reason, time.monotonic() - self._began)


def _serve(connection: Connection, adapter: Adapter) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its workers
    warnings.simplefilter("ignore")
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while True:
            connection.send(judge(connection.recv(), adapter))
