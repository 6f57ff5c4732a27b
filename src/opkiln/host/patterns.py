"""Regular expressions. ONNX's are those of RE2, which never backtracks, so no text can make a match hang."""

from typing import Any

from opkiln.errors import ModelError
from opkiln.system import interrupts

Pattern = Any
"""A compiled RE2 pattern. It matches text that is encoded as UTF-8."""


def compile_pattern(pattern: str, longest_match: bool = False) -> Pattern:
    """With `longest_match`, the longest alternative wins instead of the first."""
    with interrupts.deferred():
        import re2  # few models need it

    options = re2.Options()
    options.longest_match = longest_match
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ModelError(f"{pattern!r} is not a valid regular expression: {reason}") from None
