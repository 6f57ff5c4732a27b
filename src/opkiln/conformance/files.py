"""Reading the kit's files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyjson5

from opkiln.errors import InputError


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turns any error in the block into an `InputError` that starts with `place`. Blocks may be nested."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{place}: {error} is missing") from error
    except Exception as error:  # a damaged file can make a parser raise nearly anything
        raise InputError(f"{place}: {error}") from error


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark and with its own line ends."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file in that encoding") from error


def read_jsonc(path: Path) -> Any:
    """JSON with comments. A syntax error is reported with its line and column."""
    text = read_text(path)

    def line_and_column(offset: re.Match[str]) -> str:
        before = text[: max(int(offset[1]) - 1, 0)].split("\n")
        return f"at line {len(before)}, column {len(before[-1]) + 1}"

    with reading(path):
        try:
            return pyjson5.decode(text)
        except pyjson5.Json5DecoderException as error:
            raise InputError(re.sub(r"near (\d+)", line_and_column, str(error.message))) from error
