"""A function on arrays that keeps a plan for each kind of call that it has seen."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from opkiln.backends.common.plan import Backend, Plan
from opkiln.errors import UnsupportedError
from opkiln.graph import Builder, GuardFailed, loop_timer
from opkiln.graph.builder import Declared, Lowering
from opkiln.host.kinds import Kind, kind_of
from opkiln.ops.halves import keep_float32
from opkiln.session.turns import Turns
from opkiln.system import interrupts

MAX_PLANS = 64
"""Beyond this many, the plan that has been idle longest is dropped."""

_MAX_ATTEMPTS = 16
T = TypeVar("T")
Kinds = tuple[Kind, ...]


class Program:
    """Element types and ranks key a plan. Its guards then decide whether it serves a call."""

    def __init__(
        self, backend: Backend, lower: Lowering, declared: Sequence[Declared], keeps_float32: bool = False
    ) -> None:
        """With `keeps_float32`, 16-bit results are rounded only where they must be. See `ops.halves`."""
        self._keeps_float32 = keeps_float32
        self._backend = backend
        self._lower = lower
        self._declared = declared
        self.plans: list[tuple[Kinds, Plan]] = []
        """With their arguments' kinds, most recently used first. The list is replaced, never changed."""
        self._turns = Turns()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        refused = []
        if plans := self.plans:  # nearly every call is like the one before
            kinds, plan = plans[0]
            if kinds == tuple(map(kind_of, arguments)):
                try:
                    return plan.run(arguments)
                except GuardFailed:
                    refused.append(plan)
        return self._search(arguments, lambda plan: plan.run(arguments), refused)

    def with_plan(self, arguments: Sequence[Any], use: Callable[[Plan], T]) -> T:
        """`use(plan)` for the first plan on which it does not raise `GuardFailed`."""
        return self._search(arguments, use, [])

    def _search(self, arguments: Sequence[Any], use: Callable[[Plan], T], refused: list[Plan]) -> T:
        kinds = tuple(map(kind_of, arguments))
        # A new plan fits the call that it was made for, unless random numbers steer the graph.
        for _ in range(MAX_PLANS + _MAX_ATTEMPTS):
            plan = self._next_plan(kinds, refused) or self._new_plan(kinds, refused, arguments)
            try:
                result = use(plan)
            except GuardFailed:
                refused.append(plan)
                continue
            if self.plans[0][1] is not plan:
                self.plans = [(kinds, plan), *(entry for entry in self.plans if entry[1] is not plan)]
            return result
        raise UnsupportedError("the model's shapes change from one run to the next on the same inputs")

    def _next_plan(self, kinds: Kinds, refused: list[Plan]) -> Plan | None:
        for key, plan in self.plans:
            if key == kinds and plan not in refused:
                return plan
        return None

    def _new_plan(self, kinds: Kinds, refused: list[Plan], arguments: Sequence[Any]) -> Plan:
        def make() -> Plan:
            return self._next_plan(kinds, refused) or self._compile(kinds, arguments)

        def make_in_turn() -> Plan:
            with loop_timer.paused(), interrupts.never_lost():
                return self._turns.take(make)

        return interrupts.in_own_context(make_in_turn)

    def _compile(self, kinds: Kinds, arguments: Sequence[Any]) -> Plan:
        specialise = partial(Program, self._backend, keeps_float32=self._keeps_float32)
        with Builder(specialise, interceptor=keep_float32 if self._keeps_float32 else None) as builder:
            outputs = self._lower(list(map(builder.input, arguments, self._declared)))
        builder.examples.clear()
        plan = self._backend.compile(builder.finish(outputs))
        self.plans = [(kinds, plan), *self.plans[: MAX_PLANS - 1]]
        return plan


class TimedProgram(Program):
    """A program whose loops may take `seconds` in each call."""

    def __init__(
        self,
        backend: Backend,
        lower: Lowering,
        declared: Sequence[Declared],
        keeps_float32: bool,
        seconds: float,
    ) -> None:
        super().__init__(backend, lower, declared, keeps_float32)
        self._seconds = seconds

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.with_plan(arguments, lambda plan: plan.run(arguments))

    def with_plan(self, arguments: Sequence[Any], use: Callable[[Plan], T]) -> T:
        def search_in_time() -> T:
            with loop_timer.limited(self._seconds):
                return self._search(arguments, use, [])

        return interrupts.in_own_context(search_in_time)
