"""`shardwise verify`"""

from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.options import SourceOptions, TargetOptions, parse_storage_options
from shardwise.cli.output import complain, say


def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A Zarr array or group.")],
    against: Annotated[
        str | None, typer.Option(metavar="SRC", help="Compare all values with this source.")
    ] = None,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Decode every index and chunk, and list what is damaged.

    With --against, PATH is the target and SRC the source. Without, either kind of option is PATH's.
    """
    of_source, of_path = map(parse_storage_options, (source_options, target_options))
    original: object = against
    if against is None:
        of_path = (of_source or {}) | (of_path or {})
    elif of_source:
        original = sw.open(against, storage_options=of_source)
    report = sw.verify(path, against=original, storage_options=of_path)
    say(str(report))
    if not report:
        complain("Error: verification failed.")
        raise typer.Exit(1)
