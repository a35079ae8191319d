"""The `shardwise` command. It parses, calls the library, and prints."""

import importlib
import sys
import warnings
from typing import Annotated

import typer

from shardwise.cli.output import complain, say
from shardwise.errors import ArgumentError, ShardwiseError

# Each has a module whose `command` is a function, or a `typer.Typer` of several.
_COMMANDS = (
    "convert",
    "demo",
    "export",
    "info",
    "pack",
    "plan",
    "reshard",
    "stats",
    "verify",
    "view",
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"shardwise {version('shardwise')}")
        raise typer.Exit


def _own_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Very large arrays in sharded Zarr v3.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_own_options)
    for name in _COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 if the job failed or found damage, or with 2 for wrong usage."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain(f"Warning: {message}")
        try:
            build_app()(arguments, prog_name="shardwise")
        except (ShardwiseError, OSError, MemoryError) as error:
            complain(f"Error: {str(error) or 'Out of memory.'}")
            sys.exit(2 if isinstance(error, ArgumentError) else 1)
