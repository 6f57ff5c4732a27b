"""Tables of problems: a header that names the columns, and a problem a row."""

import csv
import re

from opkiln.conv.driver.flags import FLAGS, Settings, read_flag, read_type
from opkiln.errors import InputError

_SIZES = {
    "n": "batchsize",
    "c": "in_channels",
    "h": "in_h",
    "w": "in_w",
    "k": "out_channels",
    "y": "fil_h",
    "x": "fil_w",
}
"""The columns that every row needs, and their flags."""
_LAYOUTS = ("in_layout", "fil_layout", "out_layout")
_COLUMNS = {
    **{name: name for name in (*FLAGS, "type", "layout")},
    **_SIZES,
    "d": "in_d",
    "z": "fil_d",
    "g": "group_count",
    "groups": "group_count",
    "solver": "solution",
    **{
        f"{column}_{letter}": f"{flag}_{axis}"
        for column, flag in (("pad", "pad"), ("stride", "conv_stride"), ("dilation", "dilation"))
        for axis, letters in (("d", "dz"), ("h", "hy"), ("w", "wx"))
        for letter in letters
    },
}
_REMARKS = ("name", "layer", "note", "notes", "comment", "comments", "remarks")
_LEAST_HEADINGS = 3
_TOTAL = re.compile(r"((\w+ )?(sub-?)?totals?|average)( \(.*\))?:?", re.IGNORECASE)
_STATISTIC = re.compile(r"(sum|mean|avg|median|min|max|count):?", re.IGNORECASE)
"""These can be the names of layers too, so they mark a summary only where a number belongs."""


def is_header(line: str) -> bool:
    headings = map(_heading, _cells(line, _delimiter(line)))
    return sum(heading in _COLUMNS for heading in headings) >= _LEAST_HEADINGS


class Table:
    def __init__(self, header: str, overrides: Settings) -> None:
        self._delimiter = _delimiter(header)
        self._headings = [_heading(cell) for cell in _cells(header, self._delimiter)]
        self._overrides = overrides
        while not self._headings[-1]:
            self._headings.pop()
        names = []
        for heading in self._headings:
            if heading in _COLUMNS:
                if _COLUMNS[heading] in names:
                    raise InputError(f"the column {heading!r} repeats an earlier one")
                names.append(_COLUMNS[heading])
            elif heading and heading not in _REMARKS:
                raise InputError(
                    f"there is no column {heading!r}; use {', '.join(_SIZES)}, g, pad_x, stride_x, "
                    "dilation_x and their twins in y, or the long name of a flag"
                )
        self._defaults: Settings = {"type": "convfp8", "forw": 1, "spatial_dim": 3 if "in_d" in names else 2}
        self._sizes_above: list[list[int]] = []

    def is_summary(self, line: str) -> bool:
        """Whether a row is a total: it is labelled so, or its sizes are the sums of those above."""
        cells = _cells(line, self._delimiter)
        if any(map(_TOTAL.fullmatch, cells)) or any(map(_STATISTIC.fullmatch, self._size_cells(cells))):
            return True
        sums = [sum(column) for column in zip(*self._sizes_above, strict=False)]
        return len(self._sizes_above) > 1 and len(sums) >= _LEAST_HEADINGS and self._sizes(cells) == sums

    def row(self, line: str) -> Settings | None:
        """None for an empty row."""
        cells = _cells(line, self._delimiter)
        width = len(self._headings)
        if not any(cells):
            return None
        if sizes := self._sizes(cells):
            self._sizes_above.append(sizes)
        if any(cells[width:]) or (len(cells) < width and not self._ends_in_remarks(len(cells))):
            raise InputError(f"the row has {len(cells)} cells, and the header {width}")
        settings = dict(self._defaults)
        for heading, cell in zip(self._headings, cells, strict=False):
            if cell and heading in _COLUMNS:
                settings |= _read_cell(heading, cell)
        settings |= self._overrides
        needed = _SIZES | {"d": "in_d", "z": "fil_d"}
        unused = {1: "dzhy", 2: "dz", 3: ""}[settings["spatial_dim"]]
        missing = [column for column, flag in needed.items() if flag not in settings and column not in unused]
        if missing:
            raise InputError(f"the row has no value for {', '.join(missing)}")
        return settings

    def _size_cells(self, cells: list[str]) -> list[str]:
        pairs = zip(self._headings, cells, strict=False)
        return [cell for heading, cell in pairs if _COLUMNS.get(heading) in _SIZES.values()]

    def _sizes(self, cells: list[str]) -> list[int] | None:
        texts = [cell.removesuffix(".0") for cell in self._size_cells(cells)]
        return list(map(int, texts)) if all(map(str.isdecimal, texts)) else None

    def _ends_in_remarks(self, start: int) -> bool:
        return all(heading in _REMARKS for heading in self._headings[start:])


def _read_cell(heading: str, cell: str) -> Settings:
    name = _COLUMNS[heading]
    try:
        if name == "type":
            return {name: read_type(cell)}
        text = cell.removesuffix(".0")  # pandas writes a column with gaps as floats
        return {flag: read_flag(flag, text) for flag in (_LAYOUTS if name == "layout" else [name])}
    except (ValueError, InputError):
        raise InputError(f"{cell!r} is not a valid {name} (column {heading})") from None


def _delimiter(header: str) -> str | None:
    return next((mark for mark in "\t;," if mark in header.strip()), None)


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())
