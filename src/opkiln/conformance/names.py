"""How the names in other projects' lists stand for our cases."""

import csv
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from opkiln.conformance.cases import name_pattern
from opkiln.conformance.files import read_text, reading
from opkiln.errors import InputError

NNAPI_SUITE = "GeneratedTests."
NO_ALIASES: Mapping[str, str] = {}
_LISTED_HEADING = re.compile(r"(listed|skip[ _]?list|alias|old|from)([ _]names?)?", re.IGNORECASE)
_CASE_HEADING = re.compile(r"(corpus|case|case's|new|to)([ _]names?)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Columns:
    delimiter: str = "\t"
    listed: int = 0
    case: int = 1


def listed_pattern(listed: str, aliases: Mapping[str, str] = NO_ALIASES) -> re.Pattern[str]:
    """A name or glob. `Suite.name` also matches `Suite/name`, and `GeneratedTests.name` plain `name`."""
    bare = listed.removeprefix(NNAPI_SUITE)
    if alias := aliases.get(listed) or aliases.get(bare):
        return name_pattern(alias)
    spellings = dict.fromkeys((listed, bare, re.sub(r"^(\w+)\.", r"\1/", listed)))
    return re.compile("|".join(name_pattern(spelling).pattern for spelling in spellings), re.DOTALL)


def read_aliases(path: Path) -> dict[str, str]:
    """Maps listed names to case names. Without a header, those are the first two tab-separated columns."""
    lines = read_text(path).splitlines()
    has_header = any(_as_header(line) for line in lines)
    columns = None if has_header else _Columns()
    aliases: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if header := _as_header(line):
            columns = header
        elif columns:  # what is above the first header is a title
            with reading(f"{path}: line {number}"):
                _add_alias(aliases, _cells(line, columns.delimiter), columns)
    return aliases


def reversed_aliases(aliases: Mapping[str, str], cases: Collection[str]) -> list[str]:
    """The aliases that lead from a real case to none, as they do when the columns are swapped."""
    return [listed for listed, case in aliases.items() if listed in cases and case not in cases]


def _as_header(line: str) -> _Columns | None:
    for delimiter in "\t;,":
        cells = _cells(line.lstrip("#"), delimiter)
        listed = [index for index, cell in enumerate(cells) if _LISTED_HEADING.fullmatch(cell)]
        case = [index for index, cell in enumerate(cells) if _CASE_HEADING.fullmatch(cell)]
        if listed and case:
            return _Columns(delimiter, listed[0], case[0])
    return None


def _add_alias(aliases: dict[str, str], cells: list[str], columns: _Columns) -> None:
    if not any(cells) or cells[0].startswith("#") or cells[0].rstrip(":") in ("Total", "TOTAL"):
        return
    if len(cells) <= max(columns.listed, columns.case) or not (cells[columns.listed] and cells[columns.case]):
        raise InputError(f"expected a listed name and a case's name, separated by {columns.delimiter!r}")
    listed, case = cells[columns.listed], cells[columns.case]
    if aliases.setdefault(listed, case) != case:
        raise InputError(
            f"{listed!r} stands for both {aliases[listed]!r} and {case!r}; "
            "if the names are in other columns, head those listed_name and case_name"
        )


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
