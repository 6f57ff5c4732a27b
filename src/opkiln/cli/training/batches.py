"""Which examples go into which batch. The seed alone decides, so a run can resume at any batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opkiln.cli.inputs.specs import InputSpec
from opkiln.errors import InputError

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Batches:
    examples: int
    held_out: int
    batch_size: int
    whole_only: bool
    """A model with a fixed batch size cannot take the smaller batch that is left over."""
    seed: int

    def training(self, epoch: int) -> list[np.ndarray]:
        rows = self._shuffled()[self.held_out :]
        return self._cut(np.random.default_rng([self.seed, epoch + 1]).permutation(rows))

    def validation(self) -> list[np.ndarray]:
        return self._cut(self._shuffled()[: self.held_out])

    def _shuffled(self) -> np.ndarray:
        return np.random.default_rng(self.seed).permutation(self.examples)

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        end = len(rows)
        if self.whole_only:
            end -= len(rows) % self.batch_size
        return [rows[start : start + self.batch_size] for start in range(0, end, self.batch_size)]


def plan_batches(
    specs: Iterable[InputSpec], examples: int, validation: float, batch_size: int | None, seed: int
) -> Batches:
    if not 0 <= validation < 1:
        raise InputError(f"--validation is a share from 0 to below 1, not {validation}")
    fixed = next((spec.shape[0] for spec in specs if spec.shape and isinstance(spec.shape[0], int)), None)
    if fixed and batch_size not in (None, fixed):
        raise InputError(f"the model's batch size is fixed at {fixed}; --accumulate makes larger steps")
    smallest = fixed or 1
    held_out = 0
    if validation:  # a whole number of the smallest batches, and at least one
        held_out = max(round(examples * validation / smallest), 1) * smallest
    if examples - held_out < smallest:
        raise InputError(f"{examples} examples, less {held_out} for --validation, leave no batch to train on")
    return Batches(examples, held_out, fixed or batch_size or DEFAULT_BATCH_SIZE, bool(fixed), seed)
