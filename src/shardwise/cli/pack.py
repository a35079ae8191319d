"""`shardwise pack`"""

from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.options import Overwrite, SourceOptions, TargetOptions, parse_storage_options
from shardwise.cli.output import say


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A Zarr array or group.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The .ozx or .zip file to write.")],
    overwrite: Overwrite = False,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Copy Zarr into one ZIP file that can be read in place."""
    sw.pack(
        sw.open(source, storage_options=parse_storage_options(source_options)),
        target,
        overwrite=overwrite,
        storage_options=parse_storage_options(target_options),
    )
    say("Packed into one file.")
