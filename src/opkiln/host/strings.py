"""Operators that map each string to one result."""

from collections.abc import Callable, Sequence

import numpy as np

from opkiln.errors import InputError
from opkiln.host.patterns import compile_pattern
from opkiln.host.registry import ArrayFunction, host_operator, prepared_operator

CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


@host_operator
def concat(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(a + b, object)]


@prepared_operator
def regex_full_match(*, pattern: str) -> ArrayFunction:
    compiled = compile_pattern(pattern)

    def run(texts: np.ndarray) -> list[np.ndarray]:
        matches = [compiled.fullmatch(text.encode()) is not None for text in texts.flat]
        return [np.array(matches, bool).reshape(texts.shape)]

    return run


@prepared_operator
def normalize(*, case_change: str, stopwords: Sequence[str], is_case_sensitive: bool) -> ArrayFunction:
    """Drops the stop words and changes the case of the rest. If none is left, one empty string is."""
    change_case = CASE_CHANGES[case_change]
    comparable = CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    dropped = {comparable(word) for word in stopwords}

    def run(texts: np.ndarray) -> list[np.ndarray]:
        if texts.shape[:-1] not in ((), (1,)) or not texts.ndim:
            raise InputError(f"the input has shape {list(texts.shape)}; expected [C] or [1, C]")
        kept = [change_case(text) for text in texts.flat if comparable(text) not in dropped]
        return [np.array(kept or [""], object).reshape(*texts.shape[:-1], -1)]

    return run
