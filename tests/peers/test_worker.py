import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from opkiln.errors import ResourceError
from opkiln.peers.worker import WorkerCrashed, WorkerProcess, WorkerTimedOut


class CannotBeUnpickled:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_worker_answers_again_after_a_time_out():
    with closing(WorkerProcess(time.sleep, timeout=0.5)) as worker:
        with pytest.raises(WorkerTimedOut):
            worker.ask(60)
        worker.timeout = 60
        assert worker.ask(0) is None


def test_a_crash_carries_the_exit_code():
    with closing(WorkerProcess(os._exit, timeout=60)) as worker, pytest.raises(WorkerCrashed) as crash:
        worker.ask(3)
    assert (crash.value.exit_code, crash.value.signal) == (3, None)


def test_a_process_that_cannot_start_is_not_blamed_on_the_request():
    worker = WorkerProcess(CannotBeUnpickled(), timeout=60)
    with closing(worker), pytest.raises(ResourceError, match="could not start"):
        worker.ask(None)


def test_a_handler_may_be_defined_in_the_main_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from opkiln.peers.worker import WorkerProcess\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    worker = WorkerProcess(double, timeout=60)\n"
        "    print(worker.ask(21))\n"
        "    worker.close()\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "42\n"
