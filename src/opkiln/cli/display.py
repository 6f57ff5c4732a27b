"""Consoles, tables and the formats of numbers."""

import sys
from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

PIPE_WIDTH = 200
ABSENT = "-"
"""Fills a cell that has no value."""
BAD_INPUT = 2
"""The exit status that goes with an error."""


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is: names in models and files may well hold brackets and colons."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else PIPE_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def print_error(message: str) -> None:
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)


def print_warning(message: str) -> None:
    console(stderr=True).print(Text.assemble(("warning: ", "bold yellow"), message), soft_wrap=True)


def print_line(text: str, style: str | None = None) -> None:
    console().print(text, style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()) -> None:
    """Prints a table and a blank line. Columns whose headers are in `numeric` are aligned right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table, "")


def format_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def format_seconds(seconds: float) -> str:
    # The thresholds are where three digits would round up to 1000 of the smaller unit.
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    if seconds >= 0.0009995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"


def format_bytes(count: int | None) -> str:
    if count is None:
        return ABSENT
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def format_count(count: int, noun: str) -> str:
    """As in "1 case" and "2,000 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
