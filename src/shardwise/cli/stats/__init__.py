"""`shardwise stats`: build, update and query an array's statistics."""

from pathlib import Path
from typing import Annotated, Any

import typer

import shardwise as sw
from shardwise.cli import options
from shardwise.cli.output import say
from shardwise.errors import ArgumentError, needs_extra

command = typer.Typer(help="Means over any span or region, without a scan.", no_args_is_help=True)

ArrayPath = Annotated[str, typer.Argument(metavar="ARRAY", help="An array's path or URL.")]
Location = Annotated[
    str | None, typer.Option(metavar="PATH", help="The statistics, if not beside the array.")
]


@command.command()
def build(
    path: ArrayPath,
    over: Annotated[
        list[str], typer.Option(metavar="AXES", help="A set of axes, such as lat,lon. Repeatable.")
    ],
    weights: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="cos(COORDINATE) in degrees, or an array beside this one."
        ),
    ] = None,
    keep: Annotated[str, typer.Option(metavar="NAMES", help="Of mean,std,min,max.")] = "mean",
    block: Annotated[str, typer.Option(metavar="SHAPE", help="Such as time=120.")] = "auto",
    location: Location = None,
    zep5: Annotated[bool, typer.Option("--zep5", help="Also write a ZEP 5 group.")] = False,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Sum an array's blocks in one pass."""
    from shardwise.cli.stats.arguments import named_weights, parse_axes, parse_names
    from shardwise.stats.query.stats import snapshot_of

    array = _open(path, source_options)
    stats = sw.build_stats(
        array,
        over=[parse_axes(axes, array) for axes in over],
        weights=named_weights(weights, array),
        keep=parse_names(keep.lower()),
        block="auto" if block.strip() == "auto" else options.parse_shape(block, "--block"),
        location=location,
        zep5=zep5,
        memory=memory,
        scheduler=scheduler,
        resume=resume,
        overwrite=overwrite,
        storage_options=options.parse_storage_options(target_options),
    )
    snapshot = snapshot_of(stats)
    say(f"Built {snapshot.store}\n{snapshot.describe()}")


@command.command()
def update(
    path: ArrayPath,
    location: Location = None,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Redo what has changed since the build."""
    stats = sw.open_stats(
        _open(path, source_options),
        location=location,
        storage_options=options.parse_storage_options(target_options),
    )
    say(str(stats.update(memory=memory, scheduler=scheduler)))


@command.command()
def query(
    path: ArrayPath,
    statistic: Annotated[
        str, typer.Argument(metavar="STATISTIC", help="sum, mean, count, std, min or max.")
    ] = "mean",
    over: Annotated[
        list[str] | None, typer.Option(metavar="AXES", help="The axes to reduce; by default all.")
    ] = None,
    sel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=A..B",
            help="Dates or coordinates, both ends included. Repeat an axis for a union.",
        ),
    ] = None,
    bins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=RULE", help="A frequency such as time=MS, or edges: lat=0,30,60."
        ),
    ] = None,
    weighted: Annotated[bool, typer.Option("--weighted", help="Use the build's weights.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .csv, .nc or .png.")
    ] = None,
    overwrite: options.Overwrite = False,
    explain: Annotated[bool, typer.Option("--explain", help="Only say what it reads.")] = False,
    check: Annotated[bool, typer.Option(help="Look for changes to the data.")] = True,
    location: Location = None,
    weights: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Those that a ZEP 5 group was made with."),
    ] = None,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Print a statistic, or save it as a table, a netCDF file or a picture."""
    with needs_extra("xarray"):
        from shardwise.cli.stats import coordinates, results
    from shardwise.cli.stats.arguments import named_weights
    from shardwise.stats.reductions import STATISTICS

    if (name := statistic.strip().lower()) not in STATISTICS:
        raise ArgumentError(f"The statistic {statistic!r} is none of {', '.join(STATISTICS)}.")
    deliver = results.deliverer(output, overwrite)
    array = _open(path, source_options)
    stats = sw.open_stats(
        array,
        location=location,
        check=check,
        weights=named_weights(weights, array),
        storage_options=options.parse_storage_options(target_options),
    )
    question = coordinates.parse_query(array, over or [], sel or [], bins or [])
    if explain:
        say(str(stats.explain(**question.by_index(), weighted=weighted, statistic=name)))
        return
    values = getattr(stats, name)(**question.by_index(), weighted=weighted)
    deliver(question.label(values, name), f"{'weighted ' * weighted}{name}")


def _open(path: str, source_options: list[str] | None) -> Any:
    return sw.open_array(path, storage_options=options.parse_storage_options(source_options))
