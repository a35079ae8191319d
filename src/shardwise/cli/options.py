"""Options that several commands take, and shapes as people type them."""

import json
import re
from typing import Annotated, Any

import typer

from shardwise.errors import ArgumentError

Memory = Annotated[str, typer.Option(metavar="SIZE", help="The memory to use, such as 512MB.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with an interrupted run.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote.")]
SourceOptions = Annotated[
    list[str] | None,
    typer.Option("--source-option", metavar="K=V", help="A storage option for the source's URL."),
]
TargetOptions = Annotated[
    list[str] | None,
    typer.Option("--target-option", metavar="K=V", help="A storage option for the target's URL."),
]


def parse_shape(text: str, option: str) -> int | tuple[int, ...] | dict[str, int]:
    """`64,64`, `64x64` or `(64, 64)`; `y=64,x=64` by axis; or one number for every axis."""
    inside = text.strip().strip("()[]{}").strip()
    if re.fullmatch(r"\d+", inside) and inside == text.strip():
        return int(inside)
    if re.fullmatch(r"\d+((\s*[,xX×]\s*|\s+)\d+)*\s*,?", inside):
        return tuple(map(int, re.findall(r"\d+", inside)))
    pairs = [
        re.fullmatch(r"""\s*['"]?(.+?)['"]?\s*[=:]\s*(\d+)\s*""", part)
        for part in inside.rstrip(",").split(",")
    ]
    by_axis = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(by_axis) != len(pairs):
        raise ArgumentError(f"{option}: {text!r} is not a shape such as 64,64 or y=64,x=64.")
    return by_axis


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    options = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not equals:  # The text may be a secret, so it is not repeated.
            raise ArgumentError("A storage option must have the form NAME=VALUE.")
        is_flag = value.lower() in ("true", "false")
        options[name.strip()] = json.loads(value.lower()) if is_flag else value
    return options or None
