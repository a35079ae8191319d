"""`shardwise export`"""

from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.options import (
    Memory,
    Overwrite,
    SourceOptions,
    TargetOptions,
    parse_storage_options,
)
from shardwise.cli.output import say


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="An image, an array or a group.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The .ome.tif file or the folder.")],
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="zarr-v2, or ome-tiff, which .tif and .tiff imply."),
    ] = None,
    memory: Memory = "1GB",
    overwrite: Overwrite = False,
    source_options: SourceOptions = None,
    target_options: TargetOptions = None,
) -> None:
    """Write an image as OME-TIFF, or any dataset as Zarr v2.

    In Zarr v2, images get OME-Zarr 0.4.
    """
    sw.export(
        sw.open_source(source, storage_options=parse_storage_options(source_options)),
        target,
        format=format,
        memory=memory,
        overwrite=overwrite,
        storage_options=parse_storage_options(target_options),
    )
    say("Exported.")
