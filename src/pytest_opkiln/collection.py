"""Case files as pytest's collectors, and cases as its items."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from opkiln.conformance import Adapter, Case, Result, SkipList, find_adapter
from opkiln.conformance.formats import FORMATS, onnx_folder
from opkiln.conformance.reports import explain
from opkiln.conformance.runner import judge
from opkiln.errors import OpkilnError


class CaseCollection:
    """The part of the plug-in that is registered only on request."""

    def __init__(self, config: pytest.Config, backend: str) -> None:
        here = config.invocation_params.dir
        skip_files = [*config.getini("opkiln_skip"), *(here / name for name in config.option.opkiln_skip)]
        try:
            self.adapter = find_adapter(backend)
            self.skips = SkipList.read(*skip_files)
        except (OpkilnError, OSError) as error:
            raise pytest.UsageError(f"opkiln: {error}") from error
        self._roots = [(here / argument).resolve() for argument in config.args]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> "CaseFile | None":
        source = file_path.parent if _stands_for_folder(file_path) else file_path
        for file_format in FORMATS:
            if file_format.recognises(source):
                return CaseFile.from_parent(
                    parent, path=file_path, collection=self, file_format=file_format, source=source
                )
        return None

    def place_of(self, source: Path) -> Path:
        """Where a file or folder is below the given path, which starts its cases' names in `opkiln check`."""
        source = source.parent.resolve() / source.name
        places = (source.relative_to(root) for root in self._roots if root in source.parents)
        return next(places, Path(source.name))


def _stands_for_folder(path: Path) -> bool:
    """A test folder is collected by way of its model, because pytest selects tests only within files."""
    is_model = path.name == "model.onnx" or (path.suffix == ".onnx" and not path.with_stem("model").exists())
    return is_model and onnx_folder.recognises(path.parent)


class CaseFile(pytest.File):
    def __init__(self, *, collection: CaseCollection, file_format: Any, source: Path, **options: Any) -> None:
        super().__init__(**options)
        self._collection, self._file_format, self._source = collection, file_format, source

    def collect(self) -> Iterator["CaseItem"]:
        place = self._collection.place_of(self._source)
        for case in self._read(place):
            # Without the folders, a test's id is the same whichever path was given.
            name = case.name.removeprefix(f"{place.parent.as_posix()}/")
            item = CaseItem.from_parent(self, name=name, case=case, adapter=self._collection.adapter)
            if reason := self._collection.skips.reason(case.name):
                item.add_marker(pytest.mark.skip(reason=reason))
            yield item

    def _read(self, place: Path) -> Iterable[Case]:
        try:
            return list(self._file_format.read(self._source, place.as_posix()))
        except OpkilnError as error:
            raise self.CollectError(str(error)) from error


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, adapter: Adapter, **options: Any) -> None:
        super().__init__(**options)
        self._case, self._adapter = case, adapter

    def runtest(self) -> None:
        result = Result(self._case.name, *judge(self._case, self._adapter))
        if result.is_failure:
            pytest.fail(f"{result.status}: {explain(result)}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self._case.name
