"""The options that steer the planner, which `plan` and `convert` share."""

import re
from typing import Annotated

import typer

from shardwise.cli.options import parse_shape
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.format.reads import PRESETS

ReadsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--reads",
        metavar="SHAPE[@WEIGHT]",
        help=f"What will be read: a shape such as y=224,x=224, or one of {', '.join(PRESETS)}. "
        "May be repeated; the weight says how often.",
    ),
]
WritesOption = Annotated[
    str | None,
    typer.Option(
        "--writes",
        metavar="SHAPE",
        help="What one writer owns, such as time=1. No shard spans two.",
    ),
]
MaxFilesOption = Annotated[
    int | None,
    typer.Option("--max-files", metavar="N", help="The most files in all, metadata included."),
]


def parse_reads(texts: list[str] | None) -> list[tuple[PerAxis | str, float]] | None:
    """Shapes and presets, each with an optional weight: `1,512,512@9` or `planes@9,series`."""
    reads = []
    for text in ";".join(texts).split(";") if texts else ():
        are_presets = re.fullmatch(r"([A-Za-z _-]+(@[^,]*)?(,|$))+", text)
        parts = text.split(",") if are_presets else [text]
        reads += [_parse_read(part) for part in parts]
    return reads or None


def parse_writes(text: str | None) -> PerAxis | None:
    return None if text is None else parse_shape(text, "--writes")


def _parse_read(text: str) -> tuple[PerAxis | str, float]:
    what, at, weight = text.partition("@")
    read = parse_shape(what, "--reads") if re.search(r"\d", what) else what.strip()
    try:
        return read, float(weight) if at else 1.0
    except ValueError:
        raise ArgumentError(f"--reads: the weight in {text!r} is not a number.") from None
