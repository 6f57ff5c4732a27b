"""Checks that an input has the axes that its operator reads."""

from opkiln.errors import ModelError
from opkiln.graph import Value


def require_rank(x: Value, rank: int, what: str) -> None:
    if x.rank != rank:
        raise ModelError(f"{what} must have rank {rank}, not {x.rank}")


def require_rank_at_least(x: Value, rank: int, what: str) -> None:
    if x.rank < rank:
        raise ModelError(f"{what} must have rank {rank} or more, not {x.rank}")
