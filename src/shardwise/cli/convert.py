"""`shardwise convert`."""

import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwise.cli import options
from shardwise.cli.output import say
from shardwise.errors import ArgumentError
from shardwise.text import format_size, parse_size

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
    chunks: Annotated[
        str, typer.Option(metavar="SHAPE", help="The unit of reading, such as 1,64,64; or keep.")
    ] = "auto",
    shards: Annotated[
        str, typer.Option(metavar="SHAPE", help="The cells in one file; or none.")
    ] = "auto",
    compressor: Annotated[
        str, typer.Option(metavar="CODEC", help="Such as zstd:3 or blosc-lz4,crc32c; or keep.")
    ] = "auto",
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
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    source_option: options.SourceOptions = None,
    target_option: options.TargetOptions = None,
) -> None:
    """Copy an array or a whole dataset to sharded Zarr v3."""
    from humanfriendly import format_timespan
    from humanfriendly.text import pluralize

    from shardwise.jobs.runner import Job
    from shardwise.sources import open_dataset
    from shardwise.stores.base import Access
    from shardwise.tools.convert import plan_conversion, with_pyramid

    start = time.monotonic()
    layout = {
        "chunks": _shape_or(chunks, "--chunks", {"auto": "auto", "keep": "keep"}),
        "shards": _shape_or(shards, "--shards", {"auto": "auto", "none": None}),
        "reads": options.parse_reads(reads),
        "writes": options.parse_writes(writes),
        "max_files": max_files,
    }
    pyramid = _parse_levels(levels), options.parse_shape(coarsen, "--coarsen")
    job = Job(parse_size(memory, "--memory"), scheduler, resume, overwrite)
    source = sources if len(sources) > 1 else sources[0]
    meaning = options.parse_meaning(axes, scale, channels, pattern)
    source_options = options.parse_storage_options(source_option)
    dataset = with_pyramid(open_dataset(source, source_options, **meaning), *pyramid)
    target_options = options.parse_storage_options(target_option)
    access = Access(write=True)
    conversion = plan_conversion(dataset, target, job, access, target_options, compressor, **layout)
    if dry_run:
        _print_plan(conversion)
        return
    conversion.write("Converting")
    say(
        f"Wrote {conversion.target}: {pluralize(len(conversion.fills), 'array')} "
        f"in {format_timespan(time.monotonic() - start)}."
    )


def _shape_or(text: str, option: str, words: dict[str, str | None]) -> Any:
    word = text.strip().lower()
    return words[word] if word in words else options.parse_shape(text, option)


def _parse_levels(text: str | None) -> Any:
    if text is None:
        return None
    if (word := text.strip().lower()) == "auto":
        return word
    if not word.isdecimal():
        raise ArgumentError(f"--levels: {text!r} is neither a number nor 'auto'.")
    return int(word)


def _print_plan(conversion: "DatasetCopy") -> None:
    from humanfriendly.text import pluralize

    from shardwise.format.compressors import describe_codecs
    from shardwise.ome.summary import describe_plan

    say(describe_plan(conversion.dataset, conversion.layouts))
    methods = Counter(
        f"{describe_codecs(fill.target.metadata.codecs)}; {_method(fill)}"
        for fill in conversion.fills.values()
        if fill.route
    )
    for method, count in methods.most_common():
        say(f"{pluralize(count, 'array')}: {method}.")
    if carried := len(conversion.dataset.files):
        say(f"{pluralize(carried, 'other file')}: copied unchanged.")
    say(f"Nothing was written to {conversion.target}.")


def _method(fill: "Fill") -> str:
    assert fill.route
    if fill.copies_bytes:
        return "copied without decoding"
    first, *later = fill.route.hops
    if later:
        size = format_size(first.copy.nbytes(first.copy.target.shape) * len(later))
        return f"rechunked in {1 + len(later)} passes, with up to {size} of temporary storage"
    rereads = first.copy.rereads(first.block)
    verb = "coarsened" if fill.parent else "encoded"
    return (
        f"{verb} in one pass"
        if rereads < 1.05
        else f"{verb} from {rereads:.1f} readings of the source"
    )
