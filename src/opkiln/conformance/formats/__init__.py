"""Finds the cases under a path. A format is a module with `recognises(path)` and `read(path, name)`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from opkiln.conformance import suite, variants
from opkiln.conformance.cases import Case
from opkiln.conformance.formats import nnapi_tests, node_tests, onnx_folder, operator_file, tflite_file
from opkiln.errors import InputError

FORMATS = (onnx_folder, operator_file, nnapi_tests, tflite_file)
BUILTIN = "builtin"
NODE_TESTS = "onnx:node"
SUITES: dict[str, Callable[[], list[Case]]] = {BUILTIN: suite.cases, NODE_TESTS: node_tests.read}
"""Suites that are not files, by the name that stands in for a path."""


def read_cases(sources: Iterable[str | Path], with_variants: bool | None = None) -> list[Case]:
    """The cases of these paths and suites, each under a name of its own.

    A name starts with the case's path below its source. If two sources give the same name, each puts its
    own path in front. Unless `with_variants` says otherwise, only the built-in suite comes with variants.
    """
    found = {source: _read_source(source) for source in dict.fromkeys(map(str, sources))}
    for source, cases in found.items():
        if with_variants or (with_variants is None and source == BUILTIN):
            found[source] = variants.expand(cases)
    uses = Counter(case.name for cases in found.values() for case in cases)
    named = []
    for source, cases in found.items():
        for case in cases:
            if uses[case.name] == 1:
                named.append(case)
            else:
                named.append(replace(case, name=f"{Path(source).as_posix()}/{case.name}"))
    return named


def _read_source(source: str) -> list[Case]:
    if source in SUITES:
        return SUITES[source]()
    root = Path(source)
    if not root.exists():
        raise InputError(f"there is no file or folder {source}; built-in suites are {', '.join(SUITES)}")
    if cases := list(_search(root, root, set())):
        return cases
    raise InputError(
        f"{source} holds no test cases: expected .jsonc operator files, .jsonl.gz NNAPI tests, "
        ".tflite models, or folders with a model.onnx and a test_data_set_0"
    )


def _search(path: Path, root: Path, visited: set[Path]) -> Iterator[Case]:
    for file_format in FORMATS:
        if file_format.recognises(path):
            name = path.resolve().name if path == root else path.relative_to(root).as_posix()
            yield from file_format.read(path, name)
            return
    if path.is_dir() and path.resolve() not in visited:  # links can form a loop
        visited.add(path.resolve())
        for child in sorted(path.glob("[!.]*")):
            yield from _search(child, root, visited)
