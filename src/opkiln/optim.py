"""Optimizers and learning-rate schedules. An optimizer is a formula; the trainer holds its state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from opkiln import ops
from opkiln.errors import InputError
from opkiln.graph import Value, dtypes

Schedule = Callable[[int], float]
"""The learning rate, given how many steps have been taken."""


class Clock(NamedTuple):
    """What an optimizer needs to know about this step, as float64 scalars."""

    rate: Value
    """The learning rate."""
    number: Value
    """The step's number, from 1."""


@dataclass(frozen=True)
class Optimizer:
    lr: float | Schedule = 1e-3

    slots: ClassVar[tuple[str, ...]] = ()
    """What it keeps for each weight. Each starts as zeros."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if callable(value):  # a schedule
                continue
            numbers = value if isinstance(value, tuple | list) else [value]
            limit = 1 if name in ("betas", "momentum") else math.inf
            if not all(0 <= number < limit for number in numbers):
                raise InputError(f"{name} cannot be {value}")

    def rate(self, steps: int) -> float:
        return self.lr(steps) if callable(self.lr) else self.lr

    def update(
        self, weight: Value, grad: Value, slots: list[Value], clock: Clock
    ) -> tuple[Value, list[Value]]:
        """The new weight, and the new value of each slot."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    @property
    def slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self.momentum else ()

    def update(
        self, weight: Value, grad: Value, slots: list[Value], clock: Clock
    ) -> tuple[Value, list[Value]]:
        direction = grad + self.weight_decay * weight if self.weight_decay else grad
        if self.momentum:
            slots = [self.momentum * slots[0] + direction]
            direction = direction + self.momentum * slots[0] if self.nesterov else slots[0]
        return weight - ops.cast(clock.rate, weight.dtype) * direction, slots


@dataclass(frozen=True)
class Adam(Optimizer):
    """Weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    slots = ("mean", "square")

    def update(
        self, weight: Value, grad: Value, slots: list[Value], clock: Clock
    ) -> tuple[Value, list[Value]]:
        if self.weight_decay:
            grad = grad + self.weight_decay * weight
        direction, slots = self._direction(grad, slots, clock)
        return weight - ops.cast(clock.rate, weight.dtype) * direction, slots

    def _direction(self, grad: Value, slots: list[Value], clock: Clock) -> tuple[Value, list[Value]]:
        def unbiased(moment: Value, beta: float) -> Value:
            correction = 1 / (1 - ops.pow(ops.constant(beta, dtypes.float64), clock.number))
            return moment * ops.cast(correction, grad.dtype)

        beta1, beta2 = self.betas
        old_mean, old_square = slots
        squared = grad * grad
        mean = beta1 * old_mean + (1 - beta1) * grad
        square = beta2 * old_square + (1 - beta2) * squared
        direction = unbiased(mean, beta1) / (ops.sqrt(unbiased(square, beta2)) + self.eps)
        return direction, [mean, square]


@dataclass(frozen=True)
class AdamW(Adam):
    """Weight decay acts on the weight directly, as in PyTorch."""

    weight_decay: float = 0.01

    def update(
        self, weight: Value, grad: Value, slots: list[Value], clock: Clock
    ) -> tuple[Value, list[Value]]:
        direction, slots = self._direction(grad, slots, clock)
        return weight - ops.cast(clock.rate, weight.dtype) * (direction + self.weight_decay * weight), slots


@dataclass(frozen=True)
class LAMB(Adam):
    """AdamW's step, scaled for each tensor by the ratio of the weight's norm to the step's."""

    eps: float = 1e-6
    weight_decay: float = 0.01

    def update(
        self, weight: Value, grad: Value, slots: list[Value], clock: Clock
    ) -> tuple[Value, list[Value]]:
        direction, slots = self._direction(grad, slots, clock)
        direction += self.weight_decay * weight
        weight_norm, step_norm = (ops.sqrt(ops.reduce("add", x * x)) for x in (weight, direction))
        trust = ops.where((weight_norm > 0) & (step_norm > 0), weight_norm / step_norm, 1)
        return weight - (ops.cast(clock.rate, weight.dtype) * trust) * direction, slots


def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """Rises linearly for `steps` steps, and then starts `schedule`."""
    rate = Optimizer(schedule).rate

    def warming_up(taken: int) -> float:
        if taken < steps:
            return rate(0) * (taken + 1) / steps
        return rate(taken - steps)

    return warming_up


def _fraction_done(taken: int, steps: int) -> float:
    return min(taken / max(steps, 1), 1)


def linear(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """A straight line from `lr` to `final` over `steps` steps."""
    return lambda taken: lr + (final - lr) * _fraction_done(taken, steps)


def cosine(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `final` over `steps` steps."""
    return lambda taken: final + (lr - final) * (1 + math.cos(math.pi * _fraction_done(taken, steps))) / 2


def stepwise(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """Multiplies the rate by `factor` after each `every` steps."""
    return lambda taken: lr * factor ** (taken // max(every, 1))
