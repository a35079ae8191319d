"""`shardwise verify`"""

from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.options import (
    AxesOption,
    ChannelsOption,
    PatternOption,
    ScaleOption,
    SourceOptions,
    TargetOptions,
    parse_meaning,
    parse_storage_options,
)
from shardwise.cli.output import complain, say
from shardwise.errors import ArgumentError


def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A Zarr array or group.")],
    against: Annotated[
        str | None, typer.Option(metavar="SRC", help="Compare all values with this source.")
    ] = None,
    axes: AxesOption = None,
    scale: ScaleOption = None,
    channels: ChannelsOption = None,
    pattern: PatternOption = None,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Decode every index and chunk, and list what is damaged.

    With --against, it also compares every value with the source. Repeat the --axes and --pattern
    that convert had. --source-option is then for SRC, and --target-option for PATH.
    """
    of_source, of_path = map(parse_storage_options, (source_options, target_options))
    original = None
    meaning = parse_meaning(axes, scale, channels, pattern)
    if against is None:
        if meaning:
            raise ArgumentError(f"--{min(meaning)} describes the source, so it needs --against.")
        of_path = (of_source or {}) | (of_path or {})
    else:
        original = sw.open_source(against, storage_options=of_source, **meaning)
    report = sw.verify(path, against=original, storage_options=of_path)
    say(str(report))
    if not report:
        complain("Error: verification failed.")
        raise typer.Exit(1)
