"""ONNX Runtime Web's list of the tests to run: for each back end, `onnx`, `node` and `ops` entries."""

import re
from collections.abc import Iterator
from pathlib import Path

from opkiln.conformance.cases import name_pattern
from opkiln.conformance.files import read_jsonc, reading
from opkiln.errors import InputError

SUFFIXES = (".jsonc", ".json")
GROUPS = ("onnx", "node", "ops")
ANY_FOLDERS = "(?:.*/)?"


def is_run_list(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_run_list(path: Path, section: str | None) -> Iterator[tuple[str, re.Pattern[str]]]:
    """Each entry of one back end's section, with the names that it matches."""
    sections = read_jsonc(path)
    with reading(path):
        if not isinstance(sections, dict):
            raise InputError("expected a section for each back end")
        if section not in sections:
            raise InputError(f"name one of its sections with --section: {', '.join(sections)}")
        groups = sections[section]
        if not isinstance(groups, dict) or not all(isinstance(groups.get(key, []), list) for key in GROUPS):
            raise InputError(f"section {section!r} must hold lists named {', '.join(GROUPS)}")
        for group in GROUPS:
            for index, item in enumerate(groups.get(group, ())):
                with reading(f"{section}.{group}[{index}]"):
                    text = item["name"] if isinstance(item, dict) else item
                    pattern = _pattern(text)
                yield text, pattern


def _pattern(text: str) -> re.Pattern[str]:
    """A test matches at any depth, and a file matches the cases in it."""
    folder, _, test = text.rpartition("/")
    name = name_pattern(test.removesuffix(".jsonc")).pattern.removesuffix(r"\Z")
    return re.compile(rf"{_opset_condition(folder)}{ANY_FOLDERS}{name}(?:/|\Z)")


def _opset_condition(folder: str) -> str:
    """`opset7`, `opset{7,8}` and `!(opset14)` rule out cases that lie in other opsets' folders."""
    numbers = "|".join(re.findall(r"\d+", folder))
    if not numbers or "opset" not in folder:
        return ""
    these_numbers = f"(?:{numbers})"
    any_other_number = rf"(?!{these_numbers}/)\d+"
    ruled_out = these_numbers if folder.startswith("!") else any_other_number
    return f"(?!{ANY_FOLDERS}opset{ruled_out}/)"
