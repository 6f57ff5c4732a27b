"""`--resume`: what would give a wrong model is refused, and any other change is reported."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln.cli.display import print_line, print_warning
from opkiln.cli.training.datasets import TrainingData
from opkiln.cli.training.history import History
from opkiln.errors import InputError

if TYPE_CHECKING:
    from opkiln.train.trainer import Trainer


def resume_history(history: History, data: TrainingData, checkpoint: Path, epochs: int) -> History:
    """Puts the earlier run's losses into `history`, and returns the earlier run's own history."""
    earlier = History.read(checkpoint)
    if earlier.origin:
        earlier.origin.require_continued_by(data, checkpoint)
    history.take_over(earlier, checkpoint)
    if len(history.epochs) > epochs or len(history.losses) > history.batches_by(epochs):
        raise InputError(f"{checkpoint} is already past epoch {epochs}; raise --epochs")
    return earlier


def resume_trainer(trainer: "Trainer", checkpoint: Path) -> None:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        trainer.load(checkpoint)
    for warning in caught or ():
        print_warning(str(warning.message))


def tell_changes(earlier: History, history: History, checkpoint: Path) -> None:
    if earlier.origin is None:
        print_line(f"{checkpoint} is too old to record its data and options; they must be the same as before")
    elif earlier.origin != history.origin:
        print_warning(
            f"the data has changed since {checkpoint} was saved, with {earlier.batches.examples:,} examples "
            f"then and {history.batches.examples:,} now: some that are held out may have been trained on"
        )
    for flag, was in earlier.rate_flags.items():
        now = history.rate_flags.get(flag)
        if now != was:
            print_line(f"Going on with {flag} {now} in place of {was}")
