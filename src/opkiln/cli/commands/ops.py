"""`opkiln ops`: the operators that opkiln runs."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.columns import Columns

from opkiln.cli.display import console, print_line
from opkiln.conformance.support import OperatorSet, operator_sets

LEGEND = "Beside each ONNX operator are the opsets under which it runs."


def ops(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a Markdown page.")] = False,
) -> None:
    """List the supported operators, and those that are missing."""
    if markdown:
        print("\n\n".join(_markdown_blocks(operator_sets())))
        return
    print_line(LEGEND)
    for group in operator_sets():
        print_line(f"\n{group.title}: {_tally(group)}", style="bold")
        if group.supported:
            console().print(Columns(_entries(group), column_first=True, padding=(0, 3)))
        if group.missing:
            print_line(_missing(group), style="red")


def _markdown_blocks(groups: Sequence[OperatorSet]) -> Iterator[str]:
    yield "# Operators"
    yield f"This page is the output of `opkiln ops --markdown`. {LEGEND}"
    yield _markdown_table(("Set", "Operators"), [(f"`{group.title}`", _tally(group)) for group in groups])
    for group in groups:
        yield f"## {group.title}"
        if any(group.supported.values()):
            yield _markdown_table(("Operator", "Opsets"), list(group.supported.items()))
        elif group.supported:
            yield _markdown_table(("Operator",), [[name] for name in group.supported])
        if group.missing:
            yield _missing(group)


def _markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def _entries(group: OperatorSet) -> list[str]:
    return [f"{name} {versions}".rstrip() for name, versions in group.supported.items()]


def _tally(group: OperatorSet) -> str:
    return f"{len(group.supported)} supported" + (f", {len(group.missing)} missing" if group.missing else "")


def _missing(group: OperatorSet) -> str:
    return f"Missing: {', '.join(group.missing)}."
