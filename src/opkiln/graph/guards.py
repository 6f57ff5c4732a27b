"""Questions that lowering asked about dims, and the answers that a plan depends on.

Say the first call has n = 7. Then `guards.at_most(n, 10)` is true, and records the guard `10 - n >= 0`.
A later call with n = 3 reuses the plan, and one with n = 12 gets another.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from opkiln.graph import dims
from opkiln.graph.dims import Atom, Dim, Expr

Relation = Literal["==", "!=", ">="]


@dataclass(frozen=True)
class Guard:
    """The assumption `dim <relation> 0`."""

    dim: Dim
    relation: Relation

    def holds(self, value: int) -> bool:
        if self.relation == "==":
            return value == 0
        if self.relation == "!=":
            return value != 0
        return value >= 0

    def __str__(self) -> str:
        return f"{self.dim} {self.relation} 0"


class Guards:
    """Decides comparisons: by proof where it can, otherwise by the examples, recording a guard."""

    def __init__(self, recorded: Iterable[Guard] = ()) -> None:
        self.recorded = list(recorded)
        self._is_recorded = set(self.recorded)
        self.replacements: dict[Atom, Dim] = {}
        self.simplify = dims.Substitution(self.replacements)
        """Rewrites a dim with the equalities that the guards have established."""
        for guard in self.recorded:
            if guard.relation == "==" and isinstance(guard.dim, Expr):
                self._solve(guard.dim)

    def equal(self, a: Dim, b: Dim) -> bool:
        if a == b:
            return True
        difference = self.simplify(a - b)
        low, high = dims.bounds(difference)
        if not isinstance(difference, Expr) or low > 0 or high < 0:
            return difference == 0
        if dims.example(difference) != 0:
            self._record(Guard(difference, "!="))
            return False
        self._record(Guard(difference, "=="))
        self._solve(difference)
        return True

    def at_most(self, a: Dim, b: Dim) -> bool:
        a, b = self.simplify(a), self.simplify(b)
        if dims.at_most(a, b):
            return True
        if dims.at_most(b + 1, a):
            return False
        answer = dims.example(a) <= dims.example(b)
        self._record(Guard(b - a if answer else a - b - 1, ">="))
        return answer

    def less(self, a: Dim, b: Dim) -> bool:
        return self.at_most(a + 1, b)

    def fix(self, dim: Dim) -> int:
        """The dim as a number. The plan then serves only calls that give it this value."""
        value = dims.example(dim)
        self.equal(dim, value)
        return value

    def _record(self, guard: Guard) -> None:
        if guard not in self._is_recorded:
            self._is_recorded.add(guard)
            self.recorded.append(guard)

    def _solve(self, zero: Expr) -> None:
        """Solves `zero == 0` for its newest atom. The older ones are known wherever that one is."""
        newest = max(dims.atoms(zero), key=lambda atom: atom.serial)
        is_linear = [monomial for monomial in zero.terms if newest in monomial] == [(newest,)]
        if not is_linear:
            return
        coefficient = zero.terms[(newest,)]
        if all(other % coefficient == 0 for other in zero.terms.values()):
            self.replacements[newest] = Expr({(newest,): 1}) - zero // coefficient
            self.simplify = dims.Substitution(self.replacements)
