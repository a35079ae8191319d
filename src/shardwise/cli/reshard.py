"""`shardwise reshard`."""

import time
import warnings
from typing import Annotated

import typer

from shardwise.cli import options
from shardwise.cli.output import say
from shardwise.text import parse_size

_WARNING = (
    "This replaces the data where it lies, and nothing can open it until the end.\n"
    "Stop every program that has it open first: it would read wrong values, and lose its writes."
)


def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder of Zarr v2 or v3.")],
    chunks: options.ChunksOption = "auto",
    shards: options.ShardsOption = "auto",
    compressor: options.CompressorOption = "auto",
    reads: options.ReadsOption = None,
    writes: options.WritesOption = None,
    max_files: options.MaxFilesOption = None,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    dry_run: options.DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", help="Begin without asking.")] = False,
) -> None:
    """Turn a dataset into sharded Zarr v3 where it lies.

    After an interruption, the same command finishes the run.
    """
    from humanfriendly import format_timespan

    from shardwise.jobs.runner import Job
    from shardwise.tools.reshard import preview, reshard_folder
    from shardwise.tools.reshard.refusals import open_folder

    layout = options.parse_layout(chunks, shards, reads, writes, max_files)
    layout["compressors"] = compressor
    job, root = Job(parse_size(memory, "--memory"), scheduler), open_folder(path, locking=True)
    if dry_run or not yes:
        if not preview(root, layout, job, say):
            return
        if dry_run:
            say(f"Nothing was changed in {root}.")
            return
        say(f"\n{_WARNING}")
        typer.confirm("Begin?", abort=True)
    start = time.monotonic()
    with warnings.catch_warnings():
        if not yes:  # The plan is made anew, since the data may have changed during the question.
            warnings.simplefilter("ignore", UserWarning)
        reshard_folder(root, layout, job, say if yes else lambda _: None)
    say(f"Resharded {root} in {format_timespan(time.monotonic() - start)}.")
