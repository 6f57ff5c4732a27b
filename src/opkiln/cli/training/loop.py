"""The loop over epochs, with its progress bar and its answer to Ctrl-C."""

import math
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from opkiln.cli.display import console, print_line
from opkiln.cli.training.classes import hits
from opkiln.cli.training.datasets import TrainingData
from opkiln.cli.training.history import Epoch, History
from opkiln.errors import InputError

if TYPE_CHECKING:
    from opkiln.train.trainer import Trainer


class Stopped(Exception):
    """The user pressed Ctrl-C. It is raised between two batches, where the weights and the history agree."""


@dataclass
class EpochLoop:
    trainer: "Trainer"
    data: TrainingData
    history: History
    classifies: bool
    stop_asked: bool = False

    @contextmanager
    def answering_ctrl_c(self) -> Iterator[None]:
        """In the block, the first Ctrl-C only sets `stop_asked`. A second does not wait."""

        def ask_to_stop(*_: object) -> None:
            if self.stop_asked:
                raise KeyboardInterrupt
            self.stop_asked = True

        usual = signal.getsignal(signal.SIGINT)
        try:
            signal.signal(signal.SIGINT, ask_to_stop)
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def run(self, epochs: int, checkpoint: Path | None) -> None:
        """Goes on from where the trainer is. With a `checkpoint`, saves it after each epoch."""
        for epoch in range(len(self.history.epochs), epochs):
            title = f"Epoch {epoch + 1:>{len(str(epochs))}}/{epochs}"
            loss = self._learn(epoch, title)
            validation_loss, accuracy = self._validate()
            self.history.end_epoch(Epoch(loss, validation_loss, accuracy))
            print_line(f"{title}  {self.history.epochs[-1]}")
            if checkpoint:
                self.save(checkpoint)
        if self.stop_asked:
            raise Stopped

    def save(self, checkpoint: Path) -> None:
        self.trainer.save(checkpoint, asdict(self.history))
        self.history.write_beside(checkpoint)

    def _learn(self, epoch: int, title: str) -> float:
        """Trains on what is left of the epoch, and returns the mean loss of all of it."""
        batches = self.history.batches.training(epoch)
        losses = self.history.losses
        first = self.history.starts[epoch]
        with self._with_progress(batches, title, len(losses) - first) as remaining:
            for rows in remaining:
                losses.append(self.trainer.step(self.data.feeds(rows), self.data.targets[rows]))
        return _mean(losses[first:], batches)

    def _validate(self) -> tuple[float | None, float | None]:
        """The loss and the accuracy on the examples that are held out, where there are such figures."""
        batches = self.history.batches.validation()
        if not batches:
            return None, None
        losses = []
        right = counted = 0
        with self._with_progress(batches, "Validating") as remaining:
            for rows in remaining:
                loss, output = self.trainer.evaluate(self.data.feeds(rows), self.data.targets[rows])
                if loss is None or not math.isfinite(loss):
                    raise InputError(
                        f"the validation loss ({loss}) is not finite: "
                        "look for NaN in the data, or lower the learning rate"
                    )
                losses.append(loss)
                if self.classifies:
                    found = hits(output, self.data.targets[rows])
                    right += int(found.sum())
                    counted += found.size
        accuracy = right / counted if counted else None
        return _mean(losses, batches), accuracy

    @contextmanager
    def _with_progress(
        self, batches: list[np.ndarray], title: str, done: int = 0
    ) -> Iterator[Iterator[np.ndarray]]:
        """The batches after the first `done`, with a progress bar. Raises `Stopped` after a Ctrl-C."""
        columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task("", total=len(batches), completed=done)

        def remaining() -> Iterator[np.ndarray]:
            for rows in batches[done:]:
                if self.stop_asked:
                    raise Stopped
                yield rows
                bar.advance(task)

        with bar if sys.stderr.isatty() else nullcontext():
            yield remaining()


def _mean(losses: Sequence[float], batches: Sequence[np.ndarray]) -> float:
    return float(np.average(losses, weights=[len(rows) for rows in batches]))
