"""Where problems come from: the command line, or a file of driver lines, an MIOpen log or a table."""

import contextlib
import csv
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opkiln.conv.driver import flags, tables
from opkiln.conv.driver.cases import ConvCase, cases_of
from opkiln.conv.driver.flags import TYPE_WORDS, Settings
from opkiln.errors import InputError, OpkilnError

_PROGRAM = re.compile(r"(?:MIOpenDriver(?:\.exe)?[\"']?|\bopkiln\s+conv)(?:\s+|$)")
_COMMAND = re.compile(rf"({_PROGRAM.pattern}\w+|^\s*({'|'.join(TYPE_WORDS)}))(\s+-|\s*$)")
_LOG_ENTRY = re.compile(r"\bMIOpen(\(\w+\))?: ")
_COMMENT = re.compile(r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*")
"""Not `-#`, which is the flag of the stride in depth, nor a spreadsheet's error such as `#REF!`."""
_OTHER_OPERATIONS = ("activ", "bnorm", "CBAInfer", "dropout", "gemm", "lrn", "pool", "rnn", "softmax")

Lines = list[tuple[int, str]]


@dataclass
class ProblemList:
    """What a command or a file holds: its cases, and the lines that gave none."""

    path: Path | None = None
    """None for a single command."""
    cases: list[tuple[int | None, ConvCase]] = field(default_factory=list)
    """Each with the number of its line."""
    skipped: Counter[str] = field(default_factory=Counter)
    """How many lines there are of each of MIOpenDriver's other operations."""
    summaries: list[int] = field(default_factory=list)
    """The lines of a table's rows that only sum up others."""
    bad_lines: list[tuple[int | None, str]] = field(default_factory=list)
    """The number of each, and what is wrong with it."""

    @contextlib.contextmanager
    def at_line(self, number: int | None) -> Iterator[None]:
        """An error in a file is noted, and ends only the work on its line."""
        try:
            yield
        except OpkilnError as error:
            if self.path is None:
                raise
            if (number, str(error)) not in self.bad_lines:  # each direction may raise the same
                self.bad_lines.append((number, str(error)))

    def errors(self) -> list[str]:
        return [f"{self.path}, line {number}: {reason}" for number, reason in self.bad_lines]


def read_source(given: Settings, words: Sequence[str]) -> ProblemList:
    """`words` are the arguments that are no flags: a type, a file, or both."""
    if words and Path(words[0]).name in ("MIOpenDriver", "MIOpenDriver.exe"):
        words = words[1:]
    types = [word for word in words if word in TYPE_WORDS]
    paths = [Path(word) for word in words if word not in TYPE_WORDS]
    choices = f"a type ({', '.join(TYPE_WORDS)})"
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} is neither a file nor {choices}")
    if not words or len(types) > 1 or len(paths) > 1:
        raise InputError(f"give {choices}, a file of problems, or one of each")
    if types:
        given = given | {"type": types[0]}
    if paths:
        return read_file(paths[0], given)
    return ProblemList(cases=[(None, case) for case in cases_of(given)])


def read_file(path: Path, overrides: Settings) -> ProblemList:
    # Flags and numbers are ASCII, whatever comments and titles are in.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text")
    source, lines = ProblemList(path), _lines(text)
    commands = [(number, line) for number, line in lines if _COMMAND.search(line)]
    if commands:
        # A log holds much besides commands. Anywhere else, such a line is a mistake.
        is_log = any(_LOG_ENTRY.search(line) for _, line in lines)
        _read_commands(source, commands if is_log else lines, overrides)
    else:
        _read_table(source, lines, overrides)
    if source.bad_lines and not source.cases:
        raise InputError(source.errors()[0])
    if not source.cases:
        raise InputError(
            f"{path} holds no convolutions: expected lines such as `MIOpenDriver conv -n 16 ...`, "
            "or a table under a header such as `n c h w k y x`"
        )
    return source


def _lines(text: str) -> Lines:
    """Without comments and blank lines. A line continued by a backslash has the number of its start."""
    lines: Lines = []
    continued = False
    for number, raw in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", raw)
        start, so_far = lines.pop() if continued else (number, "")
        continued = line.rstrip().endswith("\\")
        if continued:
            line = line.rstrip().removesuffix("\\") + " "
        lines.append((start, so_far + line))
    return [(number, line) for number, line in lines if line.strip()]


def _read_commands(source: ProblemList, lines: Lines, overrides: Settings) -> None:
    for number, line in lines:
        with _reading(source, number):
            operation, *words = shlex.split(_PROGRAM.split(line)[-1]) or [""]
            if operation in TYPE_WORDS:
                settings = _read_flags(words) | {"type": operation} | overrides
                source.cases += [(number, case) for case in cases_of(settings)]
            elif _is_other_operation(operation, line):
                source.skipped[operation] += 1
            else:
                raise InputError(f"expected one of {', '.join(TYPE_WORDS)}, not {operation!r}")


def _is_other_operation(word: str, line: str) -> bool:
    follows_program = _PROGRAM.search(line) and word.isalnum() and not word.lower().startswith("conv")
    return bool(follows_program) or word.startswith(_OTHER_OPERATIONS)


def _read_flags(words: Sequence[str]) -> Settings:
    settings, others = flags.parse(words)
    if others:
        raise InputError(f"{others[0]!r} is not a flag, nor the value of one")
    for name in settings:
        if name not in flags.FLAGS:
            raise InputError(f"--{name} is for the whole run: give it on the command line")
    return settings


def _read_table(source: ProblemList, lines: Lines, overrides: Settings) -> None:
    table = None
    for number, line in lines:
        with _reading(source, number):
            if tables.is_header(line):
                table = None  # if this header is bad, the one before must not be taken for it
                table = tables.Table(line, overrides)
            elif table is None:
                continue  # a title, or a row under a bad header
            elif table.is_summary(line):
                source.summaries.append(number)
            elif settings := table.row(line):
                source.cases += [(number, case) for case in cases_of(settings)]


@contextlib.contextmanager
def _reading(source: ProblemList, number: int) -> Iterator[None]:
    with source.at_line(number):
        try:
            yield
        except (ValueError, csv.Error) as error:  # bad quoting
            raise InputError(str(error)) from None
