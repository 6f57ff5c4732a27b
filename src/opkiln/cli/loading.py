"""Opens a session, and shows a progress bar on a terminal while its kernels compile."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import opkiln
from opkiln.cli.display import console
from opkiln.frontends.model import Model


@contextmanager
def open_session(model: Path | Model, backend: str, threads: int = 0) -> Iterator[opkiln.InferenceSession]:
    """Kernels compile on the first run, so the bar lasts as long as the `with` block. Print after it."""
    columns = "Compiling kernels", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def show_progress(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total:
            bar.start()
        else:
            bar.stop()

    options = opkiln.SessionOptions()
    options.intra_op_num_threads = threads
    options.on_compile = show_progress if sys.stderr.isatty() else None
    try:
        yield opkiln.InferenceSession(model, options, backend=backend)
    finally:
        if bar.live.is_started:
            bar.stop()
