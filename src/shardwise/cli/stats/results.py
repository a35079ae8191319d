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
from shardwise.text import printable, spreadsheet_text

_TABLE_ROWS = 1000


def deliverer(output: Path | None, overwrite: bool) -> Callable[[xr.DataArray, str], None]:
    """What takes a result and the name of its statistic. A bad file fails before the query runs."""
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


def _rows(result: xr.DataArray, statistic: str) -> Iterator[tuple[Any, ...]]:
    """A header, and then a row for each value."""
    yield (*map(str, result.dims), f"{statistic} of {result.name}")
    labels = itertools.product(*(_labels(result[dim]) for dim in result.dims))
    yield from ((*row, value) for row, value in zip(labels, result.values.flat, strict=True))


def _labels(coordinate: xr.DataArray) -> list[Any]:
    if coordinate.dtype.kind in "iuf":
        return list(coordinate.values)
    return list(coordinate.to_index().astype(str))


def _print(result: xr.DataArray, statistic: str) -> None:
    if not result.ndim:
        say(str(result.item()))
        return
    header, *rows = itertools.islice(_rows(result, statistic), 1 + _TABLE_ROWS)
    table = Table(*map(printable, header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    show(table)
    if result.size > len(rows):
        say(f"These are the first {len(rows):,} of {result.size:,} rows. --output saves them all.")


def _write_csv(path: Path, result: xr.DataArray, statistic: str) -> None:
    def as_cell(value: Any) -> Any:
        if isinstance(value, str):
            return spreadsheet_text(value)
        return "" if np.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(as_cell, row) for row in _rows(result, statistic))


def _write_netcdf(path: Path, result: xr.DataArray, statistic: str) -> None:
    with needs_extra("xarray"):
        import netCDF4  # noqa: F401
    result.assign_attrs(statistic=statistic).to_netcdf(path, engine="netcdf4")


def _draw(path: Path, result: xr.DataArray, statistic: str) -> None:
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
        else:
            mesh = axes.pcolormesh(*places, result.values, shading="nearest")
            figure.colorbar(mesh, label=_with_units(result))
            axes.set(xlabel=names[0], ylabel=names[1])
        axes.set_title(f"{statistic.capitalize()} of {result.name}")
        figure.savefig(path, format="png")


def _places(coordinate: xr.DataArray) -> tuple[Any, str]:
    """Matplotlib knows only the standard calendar, so dates of the others become years."""
    if isinstance(coordinate.to_index(), xr.CFTimeIndex):
        return coordinate.dt.decimal_year.values, "year"
    return coordinate.values, _with_units(coordinate)


def _with_units(values: xr.DataArray) -> str:
    return f"{values.name} ({units})" if (units := values.attrs.get("units")) else str(values.name)
