"""`shardwise stats`: build, update and query an array's statistics."""

from pathlib import Path
from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli import options
from shardwise.cli.output import say
from shardwise.errors import ArgumentError, NotFoundError, needs_extra

command = typer.Typer(help="Means over any span or region, without a scan.", no_args_is_help=True)

ArrayPath = Annotated[str, typer.Argument(metavar="ARRAY", help="An array's path or URL.")]
NodePath = Annotated[
    str, typer.Argument(metavar="ARRAY", help="An array's path or URL, or that of a dataset.")
]
Location = Annotated[
    str | None, typer.Option(metavar="PATH", help="The statistics, if not beside the array.")
]


@command.command()
def build(
    path: NodePath,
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
    block: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPE",
            help="Such as time=MS,lat=1deg,lon=20. Give one, or one for each --over.",
        ),
    ] = None,
    overhead: Annotated[
        str, typer.Option(metavar="SHARE", help="Of the data's size, for the blocks not given.")
    ] = "5%",
    location: Location = None,
    zep5: Annotated[bool, typer.Option("--zep5", help="Also write a ZEP 5 group.")] = False,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Sum the blocks of an array or a whole dataset, in one pass."""
    from shardwise.cli.stats import arguments
    from shardwise.stats.build.build_stats import variables_over

    node = array = sw.open(path, storage_options=options.parse_storage_options(source_options))
    if isinstance(array, sw.Group):  # The variables have these axes, and their neighbours, alike.
        array, *_ = variables_over(array, list(map(arguments.parse_names, over))).values()
    built = sw.build_stats(
        node,
        over=[arguments.parse_axes(axes, array) for axes in over],
        weights=arguments.named_weights(weights, array),
        keep=arguments.parse_names(keep.lower()),
        block=arguments.parse_blocks(block, array),
        overhead=arguments.parse_share(overhead, "--overhead"),
        location=location,
        zep5=zep5,
        memory=memory,
        scheduler=scheduler,
        resume=resume,
        overwrite=overwrite,
        storage_options=options.parse_storage_options(target_options),
    )
    each = built.values() if isinstance(built, dict) else [built]
    say("\n\n".join(f"Built {stats}" for stats in each))


@command.command()
def update(
    path: NodePath,
    location: Location = None,
    memory: options.Memory = "1GB",
    scheduler: options.Scheduler = None,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Redo what has changed since the build."""
    from shardwise.group import store_of
    from shardwise.stats.format.stats_group import SUFFIX
    from shardwise.stores import open_store
    from shardwise.stores.base import Access

    node = sw.open(path, storage_options=options.parse_storage_options(source_options))
    target = options.parse_storage_options(target_options)
    if not isinstance(node, sw.Group):
        stats = sw.open_stats(node, location=location, storage_options=target)
        say(str(stats.update(memory=memory, scheduler=scheduler)))
        return
    folder = store_of(node) if location is None else open_store(location, Access(), target)
    names = [name.removesuffix(SUFFIX) for name in folder.names() if name.endswith(SUFFIX)]
    if not (names := sorted(name for name in names if name in node)):
        raise NotFoundError(f"No variable of {path} has statistics in {folder}.")
    for name in names:
        stats = sw.open_stats(node[name], location=location and folder.child(name + SUFFIX))
        say(f"{name}: {stats.update(memory=memory, scheduler=scheduler)}")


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
    groupby: Annotated[
        str | None, typer.Option(metavar="AXIS.PART", help="A climatology, such as time.month.")
    ] = None,
    regions: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One answer for each polygon of a GeoJSON file."),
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
        typer.Option(metavar="NAME", help="For an array without statistics, or a ZEP 5 group."),
    ] = None,
    source_options: options.SourceOptions = None,
    target_options: options.TargetOptions = None,
) -> None:
    """Print a statistic, or save it as CSV, netCDF or a picture."""
    with needs_extra("xarray"):
        from shardwise.cli.stats import coordinates, results
    from shardwise.cli.stats.arguments import named_weights
    from shardwise.stats.query.open_stats import open_for_query
    from shardwise.stats.query.stats import snapshot_of
    from shardwise.stats.reductions import STATISTICS
    from shardwise.stats.zep5.read import AccumulationSnapshot

    if (name := statistic.strip().lower()) not in STATISTICS:
        raise ArgumentError(f"The statistic {statistic!r} is none of {', '.join(STATISTICS)}.")
    deliver = results.deliverer(output, overwrite)
    array = sw.open_array(path, storage_options=options.parse_storage_options(source_options))
    question = coordinates.parse_query(array, over or [], sel or [], bins or [], regions, groupby)
    stats = open_for_query(
        array,
        location=location,
        check=check,
        weights=named_weights(weights, array),
        storage_options=options.parse_storage_options(target_options),
    )
    if weights and not isinstance(snapshot_of(stats), AccumulationSnapshot):
        weighted = True  # Only for a ZEP 5 group do they describe something other than the query.
    by_index = question.by_index(stats)
    if explain:
        say(str(stats.explain(**by_index, weighted=weighted, statistic=name)))
        return
    values = getattr(stats, name)(**by_index, weighted=weighted)
    deliver(question.label(values, name), f"{'weighted ' * weighted}{name}", question)
