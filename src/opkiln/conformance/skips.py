"""Skip lists: one case name or glob a line.

# The reason for the entries under this comment, down to the next blank line.
test_bernoulli*
test_cast_overflow  # A reason for this entry alone.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from opkiln.conformance.cases import Result, Status
from opkiln.conformance.files import read_text
from opkiln.conformance.names import NO_ALIASES, listed_pattern
from opkiln.conformance.run_lists import is_run_list, read_run_list
from opkiln.errors import InputError
from opkiln.files import write_whole

LONGEST_REASON = 200
COMMENT_MARK = re.compile(r"(?:^|\s)#")
WRITTEN_REASON = re.compile(f"({'|'.join(Status)}): ")
"""How the reasons that `update_skip_file` writes begin, which tells them from a person's."""


@dataclass(frozen=True)
class ListEntry:
    text: str
    place: str
    pattern: re.Pattern[str]
    reason: str = ""


class SkipList:
    """The cases to leave out: those that `entries` name, and those that one of `run_lists` does not name."""

    def __init__(
        self, entries: Sequence[ListEntry] = (), run_lists: Mapping[str, Sequence[ListEntry]] | None = None
    ) -> None:
        self.entries = entries
        self.run_lists = run_lists or {}

    @classmethod
    def read(
        cls, *paths: Path, aliases: Mapping[str, str] = NO_ALIASES, section: str | None = None
    ) -> "SkipList":
        """`section` is the back end to take from a list in ONNX Runtime Web's form."""
        entries: list[ListEntry] = []
        run_lists = {}
        for path in paths:
            if is_run_list(path):
                title = f"{path.name}, section {section}"
                run_lists[title] = [
                    ListEntry(text, title, match) for text, match in read_run_list(path, section)
                ]
            else:
                entries += _entries(read_text(path), path, aliases)
        if section and not run_lists:
            raise InputError("--section needs a --skip list in ONNX Runtime Web's .jsonc form")
        return cls(entries, run_lists)

    def reason(self, name: str) -> str | None:
        """Why the case is skipped, or None if it is not."""
        for entry in self.entries:
            if entry.pattern.match(name):
                return entry.reason
        for title, wanted in self.run_lists.items():
            if not any(entry.pattern.match(name) for entry in wanted):
                return f"not listed in {title}"
        return None

    def unmatched(self, names: Collection[str]) -> list[ListEntry]:
        entries = chain(self.entries, *self.run_lists.values())
        return [entry for entry in entries if not any(map(entry.pattern.match, names))]

    def verdict(self, result: Result) -> Result:
        """The result to report. A listed case counts as skipped, or as a failure if it ran and passed."""
        reason = self.reason(result.name)
        if reason is None:
            return result
        if result.status == Status.PASS:
            return Result(result.name, Status.FAIL, f"passes, but is skipped: {reason}", result.seconds)
        return Result(result.name, Status.SKIPPED, reason, result.seconds)


def update_skip_file(path: Path, results: Sequence[Result], aliases: Mapping[str, str] = NO_ALIASES) -> None:
    """Makes the file list every case that did not pass, and no longer name those that did.

    Comments, globs and the names of cases outside this run stay as they are. A case may have several
    results, one for each back end, and passes only if they all do.
    """
    text = read_text(path) if path.exists() else ""
    listed = SkipList(list(_entries(text, path, aliases)))
    failed = {result.name: result for result in results if result.status != Status.PASS}
    passed = {result.name for result in results} - failed.keys()
    lines = []
    for line in text.splitlines():
        name, comment = _split(line)
        if not (name and _has_passed(name, passed, failed.keys(), aliases)):
            lines.append(line)
        elif comment and not WRITTEN_REASON.match(comment):
            lines.append(f"# Passes now: {line.strip()}")
    lines += [
        f"{_as_entry(name)}  # {result.status}: {result.reason[:LONGEST_REASON]}".rstrip()
        for name, result in failed.items()
        if listed.reason(name) is None
    ]
    line_end = "\r\n" if "\r\n" in text else "\n"
    write_whole(path, "".join(line + line_end for line in lines).encode())


def _has_passed(entry: str, passed: Iterable[str], failed: Iterable[str], aliases: Mapping[str, str]) -> bool:
    """Whether the entry names a case that passed, and none that failed.

    A glob that a person wrote names no case. One that `_as_entry` wrote for an awkward name does.
    """
    pattern = listed_pattern(entry, aliases)
    is_glob = "*" in entry or "?" in entry
    named = (name for name in filter(pattern.match, passed) if not is_glob or _as_entry(name) == entry)
    return any(named) and not any(map(pattern.match, failed))


def _as_entry(name: str) -> str:
    """A character that a line could not carry, or that would start a comment, becomes a wild card."""
    return re.sub(r"(?<!\S)#|[^\S ]|^ | $", "?", name)


def _entries(text: str, path: Path, aliases: Mapping[str, str]) -> Iterator[ListEntry]:
    heading: list[str] = []  # the lines of the comment that gives the reason for the entries below it
    follows_an_entry = False
    for number, line in enumerate(text.splitlines(), 1):
        name, comment = _split(line)
        if name:
            place = f"{path.name}, line {number}"
            reason = comment or " ".join(heading) or f"listed in {place}"
            yield ListEntry(name, place, listed_pattern(name, aliases), reason)
        elif not line.strip():
            heading = []
        elif follows_an_entry:
            heading = [comment]
        else:
            heading.append(comment)
        follows_an_entry = bool(name)


def _split(line: str) -> tuple[str, str]:
    """A line's name and its comment. Either may be empty."""
    name, *comment = COMMENT_MARK.split(line, maxsplit=1)
    return name.strip(), "".join(comment).strip()
