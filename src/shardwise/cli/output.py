"""Printing. Names and attributes come from files, so nothing in them is markup or a command."""

import sys

from rich.console import Console, RenderableType

from shardwise.text import printable


def say(text: str = "") -> None:
    print(printable(text))


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def show(renderable: RenderableType) -> None:
    """Print a table or a tree, whose texts have been through `printable`."""
    width = None if sys.stdout.isatty() else 200
    Console(markup=False, emoji=False, highlight=False, width=width).print(renderable)
