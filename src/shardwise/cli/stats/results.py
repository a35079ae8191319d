"""A labelled statistic as a table, a CSV or netCDF file, or a picture."""

import csv
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from rich.table import Table

from shardwise.cli.output import say, show
from shardwise.errors import ArgumentError, ExistsError, NotFoundError, needs_extra
from shardwise.integrations.xarray.labelled_query import REGION, LabelledQuery
from shardwise.integrations.xarray.labels import is_dates, is_latitude, is_longitude
from shardwise.stats.query.polygons import TURN
from shardwise.text import printable, spreadsheet_text

_TABLE_ROWS = 1000
_DIGITS = 6
_LEGEND_LINES = 12


Deliver = Callable[[xr.DataArray, str, LabelledQuery], None]


def deliverer(output: Path | None, overwrite: bool) -> Deliver:
    """What takes a result, its statistic and its query. A bad file fails before the query runs."""
    if output is None:
        return _print
    output = output.expanduser()
    writers = {".csv": _write_csv, ".nc": _write_netcdf, ".png": _draw}
    if (writer := writers.get(output.suffix.lower())) is None:
        raise ArgumentError(f"--output: {output} does not end in one of {', '.join(writers)}.")
    if output.exists() and not overwrite:
        raise ExistsError(f"{output} already exists. To replace it, use --overwrite.")
    if not output.parent.is_dir():
        raise NotFoundError(f"--output: there is no folder {output.parent}.")
    return functools.partial(writer, output)


def _rows(result: xr.DataArray) -> Iterator[tuple[Any, ...]]:
    labels = itertools.product(*(_labels(result[dim]) for dim in result.dims))
    return ((*row, value) for row, value in zip(labels, result.values.flat, strict=True))


def _labels(coordinate: xr.DataArray) -> list[Any]:
    if coordinate.dtype.kind in "iuf":
        return list(coordinate.values)
    return list(coordinate.to_index().astype(str))


def _print(result: xr.DataArray, statistic: str, query: LabelledQuery) -> None:
    if not result.ndim:  # A script may read this, so it has every digit and nothing else.
        say(str(result.item()))
        return
    header = [
        *(_with_units(result[dim]) for dim in result.dims),
        f"{statistic} of {_with_units(result)}",
    ]
    table = Table(*map(printable, header), box=None, pad_edge=False)
    rows = list(itertools.islice(_rows(result), _TABLE_ROWS))
    for *labels, value in rows:
        cells = [
            f"{label:.7g}" if isinstance(label, np.floating) else str(label) for label in labels
        ]
        table.add_row(*map(printable, cells), _rounded(value))
    show(table)
    if result.size > len(rows):
        say(f"These are the first {len(rows):,} of {result.size:,} rows. --output saves them all.")


def _rounded(value: Any) -> str:
    """To a few significant digits, but never short of the point."""
    if isinstance(value, np.integer):
        return str(value)
    return f"{value:.0f}" if 10 ** (_DIGITS - 1) <= abs(value) < 1e15 else f"{value:.{_DIGITS}g}"


def _write_csv(path: Path, result: xr.DataArray, statistic: str, query: LabelledQuery) -> None:
    def as_cell(value: Any) -> Any:
        if isinstance(value, str):
            return spreadsheet_text(value)
        return "" if np.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        header = (*map(str, result.dims), f"{statistic} of {result.name}")
        rows = itertools.chain([header], _rows(result))
        csv.writer(file).writerows(map(as_cell, row) for row in rows)


def _write_netcdf(path: Path, result: xr.DataArray, statistic: str, query: LabelledQuery) -> None:
    with needs_extra("xarray"):
        import netCDF4  # noqa: F401
    facts = {"statistic": statistic, **_extent(query)}
    for dim, index in result.indexes.items():  # Such as those of --groupby time.date.
        if index.dtype == object and not is_dates(index):
            result = result.assign_coords({dim: result[dim].astype(str)})
    name = "values" if result.name in result.coords else result.name
    result.assign_attrs(facts).to_dataset(name=name).assign_attrs(facts).to_netcdf(
        path, engine="netcdf4"
    )


def _extent(query: LabelledQuery) -> dict[str, Any]:
    """The labels of the cells that went into a result, also by ACDD's names where it has some."""
    facts: dict[str, Any] = {}
    spans = []
    for axis, dim in enumerate(query.frame.dims):
        coordinate = query.frame[dim]
        cells = np.atleast_1d(query.cells.get(dim, np.arange(len(coordinate))))
        if query.regions and axis in query.regions.axes:
            at = query.regions.axes.index(axis)
            cells = cells[np.isin(cells, np.concatenate([f.cells[at] for f in query.regions.each]))]
        if not len(cells):
            continue
        breaks = np.flatnonzero(np.abs(np.diff(cells)) != 1)
        ends = _labels(
            coordinate[np.column_stack([cells[[0, *(breaks + 1)]], cells[[*breaks, -1]]]).ravel()]
        )
        ranges = (f"{first!s}..{last!s}" for first, last in zip(ends[::2], ends[1::2], strict=True))
        spans.append(f"{dim}={','.join(ranges)}")
        index = coordinate.to_index()[cells]
        if is_dates(index):
            facts["time_coverage_start"] = index.min().isoformat()
            facts["time_coverage_end"] = index.max().isoformat()
        elif is_latitude(coordinate):
            facts |= {"geospatial_lat_min": index.min(), "geospatial_lat_max": index.max()}
        elif is_longitude(coordinate):  # Across the seam, the western end has the higher label.
            low, high = (
                (index.min(), index.max()) if index.is_monotonic_decreasing else index[[0, -1]]
            )
            facts |= {"geospatial_lon_min": low, "geospatial_lon_max": high}
    return facts | {"reduced": " ".join(map(str, query.reduced)), "selection": "; ".join(spans)}


def _draw(path: Path, result: xr.DataArray, statistic: str, query: LabelledQuery) -> None:
    with needs_extra("plot"):
        import matplotlib
        from matplotlib.figure import Figure

    result = result.squeeze() if result.ndim > 2 else result
    if result.ndim not in (1, 2) or not result.size:
        raise ArgumentError(
            f"A picture shows a series or a map, and this result has shape {dict(result.sizes)}. "
            "Change --over or --sel."
        )
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        axes = figure.subplots()
        places, names = zip(*(_places(result[dim]) for dim in reversed(result.dims)), strict=True)
        if result.ndim == 1:
            axes.plot(*places, result.values, marker="." if result.size < 100 else "")
            axes.set(xlabel=names[0], ylabel=_with_units(result))
        elif result.dims[0] == REGION:
            lines = axes.plot(places[0], result.values.T)
            axes.set(xlabel=names[0], ylabel=_with_units(result))
            if len(lines) <= _LEGEND_LINES:
                figure.legend(lines, list(map(str, places[1])), loc="outside right upper")
        else:
            mesh = axes.pcolormesh(*places, result.values, shading="nearest")
            figure.colorbar(mesh, label=_with_units(result))
            axes.set(xlabel=names[0], ylabel=names[1])
        for axis, dim in zip([axes.xaxis, axes.yaxis], reversed(result.dims), strict=False):
            if is_longitude(result[dim]) and _crosses_seam(labels := result[dim].values):
                west = 0 if labels.min() >= 0 else -TURN / 2
                axis.set_major_formatter(functools.partial(_as_in_file, west))
        axes.set_title(f"{statistic.capitalize()} of {result.name}")
        figure.savefig(path, format="png")


def _places(coordinate: xr.DataArray) -> tuple[Any, str]:
    """Matplotlib knows only the standard calendar, so dates of the others become years."""
    if isinstance(coordinate.to_index(), xr.CFTimeIndex):
        return coordinate.dt.decimal_year.values, "year"
    values = coordinate.values
    if is_longitude(coordinate) and _crosses_seam(values):
        values = values[0] + np.cumsum(np.diff(values.astype(float), prepend=values[0]) % TURN)
    return values, _with_units(coordinate)


def _as_in_file(west: float, longitude: float, _: object) -> str:
    return f"{(longitude - west) % TURN + west:g}"


def _crosses_seam(longitudes: Any) -> bool:
    steps = np.diff(longitudes.astype(float))
    return bool((steps < 0).any() and ((steps > 0).any() or steps.min() < -TURN / 2))


def _with_units(values: xr.DataArray) -> str:
    return f"{values.name} ({units})" if (units := values.attrs.get("units")) else str(values.name)
