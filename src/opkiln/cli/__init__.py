"""The `opkiln` command line.

`commands` has one module for each command. What they share lies beside it: `options` declares the common
flags, `inputs` makes feeds, `loading` opens a session, and `outputs` and `display` show the results.
`training` holds the parts of `opkiln train`.
"""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import opkiln
from opkiln.cli.commands import bench, check, conv, diff, info, ops, run, train
from opkiln.cli.display import BAD_INPUT, print_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(info.info)
app.command()(bench.bench)
app.command()(train.train)
app.command()(check.check)
app.command()(diff.diff)
app.command(context_settings=conv.OWN_PARSING, add_help_option=False)(conv.conv)
app.command()(ops.ops)


def show_version(asked: bool) -> None:
    if asked:
        print(f"opkiln {opkiln.__version__}")
        raise typer.Exit


@app.callback()
def top_level(
    version: Annotated[
        bool,
        typer.Option("--version", callback=show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Compile neural networks to machine code and run them."""


def _format_warning(message: Warning | str, *place: object, **named: object) -> str:
    """Leaves out the file and line of the warning, which mean nothing to a user."""
    return f"warning: {message}\n"


def main(arguments: Sequence[str] | None = None) -> None:
    # Names come from files, and may hold characters that the locale lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = _format_warning
    try:
        app(arguments, prog_name="opkiln")
    except (opkiln.OpkilnError, OSError, MemoryError) as error:
        print_error(str(error) or "out of memory")
        sys.exit(BAD_INPUT)
