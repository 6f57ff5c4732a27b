"""One of the two back ends under comparison. It runs in a worker process, so it may crash or hang."""

import signal
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opkiln.conformance.diff.network import Submodel
from opkiln.files import write_whole
from opkiln.peers.adapters.base import Adapter, RunFunction
from opkiln.peers.worker import DEFAULT_TIMEOUT, WorkerCrashed, WorkerProcess, WorkerTimedOut


class RunFailed(Exception):
    """A back end gave no outputs. The message goes after its name."""


class Side:
    def __init__(self, name: str, adapter: Adapter, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.name = name
        self._worker = WorkerProcess(partial(answer, adapter), timeout)

    def run(self, submodel: Submodel) -> dict[str, Any]:
        """The outputs, by the network's names."""
        # The folder is made here, not in the worker, so that it is removed even after a crash.
        with TemporaryDirectory(prefix="opkiln-") as folder:
            outputs = self._ask(submodel, Path(folder))
        if isinstance(outputs, RunFailed):
            raise outputs
        return outputs

    def close(self) -> None:
        self._worker.close()

    def _ask(self, submodel: Submodel, folder: Path) -> dict[str, Any] | RunFailed:
        try:
            return self._worker.ask((submodel, folder))
        except WorkerTimedOut:
            return RunFailed(f"gives no result in {self._worker.timeout:g} s")
        except WorkerCrashed as crash:
            cause = signal.strsignal(crash.signal) if crash.signal else f"status {crash.exit_code}"
            return RunFailed(f"crashes: {cause}")


def answer(adapter: Adapter, request: tuple[Submodel, Path]) -> dict[str, Any] | RunFailed:
    """Runs a submodel in this process. The path is a folder for a model that must be a file."""
    submodel, folder = request
    try:
        run = _load(adapter, submodel, folder)
        outputs = run(list(submodel.outputs.values()), submodel.feeds)
        return dict(zip(submodel.outputs, outputs, strict=True))
    except Exception as error:
        verb = "does not support it" if adapter.is_unsupported(error) else "fails"
        return RunFailed(f"{verb}: {' '.join(str(error).split()) or type(error).__name__}")


def _load(adapter: Adapter, submodel: Submodel, folder: Path) -> RunFunction:
    if not submodel.is_tflite:
        return adapter.load(submodel.model)
    path = folder / "model.tflite"
    write_whole(path, submodel.model)
    return adapter.load_tflite(path)
