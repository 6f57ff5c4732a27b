"""Results as one self-contained page. It holds them as data, and its script draws only what is asked for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opkiln.conformance.cases import Case, Result, Status
from opkiln.conformance.reports.subjects import subject_of
from opkiln.conformance.reports.text import count_statuses, printable
from opkiln.files import write_whole

RerunCommand = Callable[[str, str], str]
"""Takes the names of a back end and a case, and gives the command line that runs that case alone."""


def write_html(
    path: Path, runs: Mapping[str, Sequence[Result]], cases: Iterable[Case], command: RerunCommand
) -> None:
    """`runs` has each back end's results under its name."""
    import jinja2  # only this report needs it

    entries = {case.name: _case_entry(case) for case in cases}
    for backend, results in runs.items():
        for result in results:
            entries[result.name]["results"].append(_result_entry(result, backend, command))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "page"), autoescape=True)
    page = templates.get_template("report.html").render(
        totals={printable(backend): count_statuses(results) for backend, results in runs.items()},
        statuses=list(Status),
        cases=list(entries.values()),
    )
    write_whole(path, page.encode())


def _case_entry(case: Case) -> dict[str, Any]:
    operators, element_type = subject_of(case)
    return {
        "name": printable(case.name),
        "operators": list(map(printable, operators)),
        "type": printable(element_type),
        "results": [],
    }


def _result_entry(result: Result, backend: str, command: RerunCommand) -> dict[str, Any]:
    entry: dict[str, Any] = {"backend": printable(backend), "status": result.status}
    if result.reason:
        entry["reason"] = printable(result.reason)
    if result.is_failure:
        entry["command"] = printable(command(backend, result.name))
        entry["values"] = [
            (str(list(place)), printable(expected), printable(actual))
            for place, expected, actual in result.mismatches
        ]
    return entry
