"""`shardwise convert`."""

import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwise.cli import options
from shardwise.cli.output import say
from shardwise.errors import ArgumentError
from shardwise.text import counted, format_size, parse_size

if TYPE_CHECKING:
    from shardwise.copying.copier import DatasetCopy
    from shardwise.copying.plan import Fill


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="Zarr, an image file, .npy or netCDF; or several files, their folder or a glob.",
        ),
    ],
    target: Annotated[
        str, typer.Argument(metavar="DST", help="A new folder or URL, or a .ozx or .zip file.")
    ],
    chunks: options.ChunksOption = "auto",
    shards: options.ShardsOption = "auto",
    compressor: options.CompressorOption = "auto",
    reads: options.ReadsOption = None,
    writes: options.WritesOption = None,
    max_files: options.MaxFilesOption = None,
    axes: options.AxesOption = None,
    scale: options.ScaleOption = None,
    channels: options.ChannelsOption = None,
    pattern: options.PatternOption = None,
    levels: Annotated[
        str | None, typer.Option(metavar="N", help="Build a pyramid of N levels in all; or auto.")
    ] = None,
    coarsen: Annotated[
        str, typer.Option(metavar="FACTOR", help="Between levels: 3 for y and x, or z=2,y=2,x=2.")
    ] = "2",
    append_dim: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Add new steps along this dimension, and revise known ones."
        ),
    ] = None,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    dry_run: options.DryRun = False,
    source_option: options.SourceOptions = None,
    target_option: options.TargetOptions = None,
) -> None:
    """Copy an array or a whole dataset to sharded Zarr v3."""
    from humanfriendly import format_timespan

    from shardwise.jobs.runner import Job
    from shardwise.sources import open_dataset
    from shardwise.stores.base import Access
    from shardwise.streams.append_steps import DatasetAppend
    from shardwise.tools.convert import plan_conversion, with_pyramid

    start = time.monotonic()
    layout = options.parse_layout(chunks, shards, reads, writes, max_files)
    pyramid = _parse_levels(levels), options.parse_shape(coarsen, "--coarsen")
    job = Job(parse_size(memory, "--memory"), scheduler, resume, overwrite)
    source = sources if len(sources) > 1 else sources[0]
    meaning = options.parse_meaning(axes, scale, channels, pattern)
    source_options = options.parse_storage_options(source_option)
    opened = open_dataset(source, source_options, along=append_dim, **meaning)
    dataset = with_pyramid(opened, *pyramid)
    target_options = options.parse_storage_options(target_option)
    access = Access(write=True)
    conversion = plan_conversion(
        dataset, target, job, access, target_options, compressor, append_dim, **layout
    )
    if isinstance(conversion, DatasetAppend):
        added, revised = conversion.count() if dry_run else conversion.write("Appending")
        verb = "Would add" if dry_run else "Added"
        say(
            f"{verb} {counted(added, 'step')} to {conversion.target}, "
            f"which had {revised:,} of the source's already."
        )
        return
    if dry_run:
        _print_plan(conversion)
        return
    conversion.write("Converting")
    say(
        f"Wrote {conversion.target}: {counted(len(conversion.fills), 'array')} "
        f"in {format_timespan(time.monotonic() - start)}."
    )


def _parse_levels(text: str | None) -> Any:
    if text is None:
        return None
    if (word := text.strip().lower()) == "auto":
        return word
    if not word.isdecimal():
        raise ArgumentError(f"--levels: {text!r} is neither a number nor 'auto'.")
    return int(word)


def _print_plan(conversion: "DatasetCopy") -> None:
    from shardwise.format.compressors import describe_codecs
    from shardwise.ome.summary import describe_plan

    say(describe_plan(conversion.dataset, conversion.layouts))
    methods = Counter(
        f"{describe_codecs(fill.target.metadata.codecs)}; {_method(fill)}"
        for fill in conversion.fills.values()
        if fill.route
    )
    for method, count in methods.most_common():
        say(f"{counted(count, 'array')}: {method}.")
    if carried := len(conversion.dataset.files):
        say(f"{counted(carried, 'other file')}: copied unchanged.")
    say(f"Nothing was written to {conversion.target}.")


def _method(fill: "Fill") -> str:
    from shardwise.copying.plan import describe_pass

    assert fill.route
    first, *later = fill.route.hops
    if later and not fill.copies_bytes:
        size = format_size(first.copy.nbytes(first.copy.target.shape) * len(later))
        return f"rechunked in {1 + len(later)} passes, with up to {size} of temporary storage"
    return describe_pass(first, fill.copies_bytes, "coarsened" if fill.parent else "encoded")
