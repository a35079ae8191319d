"""`shardwise plan`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.options import (
    AxesOption,
    ChannelsOption,
    MaxFilesOption,
    PatternOption,
    ReadsOption,
    ScaleOption,
    SourceOptions,
    WritesOption,
    parse_meaning,
    parse_reads,
    parse_shape,
    parse_storage_options,
    parse_writes,
)
from shardwise.cli.output import say
from shardwise.cli.plots import plot_plan
from shardwise.copying.dataset import Cells, Dataset
from shardwise.copying.plan import plan_dataset
from shardwise.errors import ArgumentError
from shardwise.layout.choose import Layout
from shardwise.layout.report import describe_layout, layout_for
from shardwise.ome.field_sizes import with_fields
from shardwise.ome.summary import describe_plan
from shardwise.sources import open_dataset
from shardwise.text import format_size, text_table
from shardwise.tools.measure_layouts import take_sample, try_layout


def command(
    path: Annotated[
        str | None, typer.Argument(metavar="[PATH]", help="Anything that convert takes.")
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            "--shape", metavar="SHAPE", help="Instead of PATH: 19,512,512 or z=19,y=512,x=512."
        ),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="With --shape: uint16.")] = None,
    reads: ReadsOption = None,
    writes: WritesOption = None,
    max_files: MaxFilesOption = None,
    storage: Annotated[
        str, typer.Option(metavar="KIND", help="Where the array will be: local or remote.")
    ] = "local",
    measure: Annotated[
        bool, typer.Option("--measure", help="Time the best chunks and codecs on a sample of PATH.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw files against read time.")
    ] = None,
    axes: AxesOption = None,
    scale: ScaleOption = None,
    channels: ChannelsOption = None,
    pattern: PatternOption = None,
    source_options: SourceOptions = None,
) -> None:
    """Choose chunks and shards for how data will be read, and say why."""
    wishes: dict[str, Any] = {
        "reads": parse_reads(reads),
        "writes": parse_writes(writes),
        "storage": storage.lower(),
        "max_files": max_files,
    }
    meaning = parse_meaning(axes, scale, channels, pattern)
    if path is not None and shape is None and dtype is None:
        options = parse_storage_options(source_options)
        layout, cells = _plan_source(open_dataset(path, options, **meaning), wishes)
    elif path is None and shape is not None and dtype is not None:
        if meaning:
            raise ArgumentError(
                f"--{min(meaning)} describes a source: give PATH instead of --shape."
            )
        if measure:
            raise ArgumentError("--measure needs data to time: give PATH instead of --shape.")
        layout = _plan_shape(shape, dtype, wishes)
    else:
        raise ArgumentError("Give either PATH, or both --shape and --dtype.")
    if plot:
        plot_plan(layout, plot)
    say(describe_layout(layout))
    if measure:
        _measure(layout, cells)


def _plan_shape(shape: str, dtype: str, wishes: dict[str, Any]) -> Layout:
    given = parse_shape(shape, "--shape")
    if isinstance(given, dict):
        return layout_for(tuple(given.values()), dtype, names=tuple(given), **wishes)
    return layout_for(given, dtype, names=None, **wishes)


def _plan_source(dataset: Dataset, wishes: dict[str, Any]) -> tuple[Layout, Cells]:
    """Print the plan of a hierarchy, and return its largest array."""
    if not dataset.arrays:
        raise ArgumentError("The source holds no array to plan for.")
    layouts = plan_dataset(dataset := with_fields(dataset), **wishes)
    largest = max(dataset.arrays, key=lambda name: layouts[name].needs.nbytes)
    if dataset.groups:
        say(f"{describe_plan(dataset, layouts)}\n\nThe largest array, {largest}:\n")
    return layouts[largest], dataset.arrays[largest].cells


def _measure(layout: Layout, cells: Cells) -> None:
    if not layout.needs.nbytes or not layout.chunks:
        raise ArgumentError(f"--measure: an array of shape {cells.shape} has no reads to time.")
    sample = take_sample(cells, layout.needs.reads)
    say(f"\nMeasured on a sample of {sample.shape}, on this machine's disk with a warm cache:\n")
    trials = try_layout(layout, sample)
    rows = [
        (
            trial.chunks,
            trial.compressors,
            f"{trial.ratio:,.2f}×",
            f"{format_size(sample.nbytes / trial.write_seconds)}/s",
            f"{trial.read_seconds * 1e3:,.3f} ms",
        )
        for trial in trials
    ]
    say(text_table([("chunks", "compressor", "compression", "write", "read"), *rows]))
    best = min(trials, key=lambda trial: trial.read_seconds)
    chunks = ",".join(map(str, best.chunks))
    say(f"\nThe quickest reads: --chunks {chunks} --compressor {best.compressors}")
