"""The share of each cell of a grid of latitudes and longitudes that a polygon covers."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, NotFoundError, needs_extra
from shardwise.format.selection import Indices
from shardwise.stats.query.regions import Footprint
from shardwise.stats.reductions import Floats

TURN = 360
# An edge this long may be meant to go the short way, across the antimeridian.
_LONG_EDGE = 270
# A share this much smaller than a region's largest is a rounding error along a cell's border.
_SLIVER = 1e-9
# A cell that is centred on a pole reaches past it, and so may a polygon.
_MAX_LATITUDE = 91


def features_of(given: Any) -> list[tuple[Any, Any]] | None:
    """The names and geometries in a GeoJSON file or a feature collection, or else None."""
    if is_file := isinstance(given, str | os.PathLike):
        try:
            document = json.loads(Path(given).expanduser().read_bytes())
        except OSError as error:
            raise NotFoundError(f"regions: cannot read {given}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"regions: {given} is not GeoJSON: {error}.") from None
    else:
        document = getattr(given, "__geo_interface__", given)
    kind = document.get("type") if isinstance(document, Mapping) else None
    is_collection = isinstance(kind, str) and kind == "FeatureCollection"
    if not is_collection and not is_file:
        return None
    try:
        features = document["features"] if is_collection else [document]
        names = [(feature.get("properties") or {}).get("name") for feature in features]
    except (AttributeError, KeyError, TypeError):
        raise ArgumentError(f"regions: {str(given)!r:.80} holds no GeoJSON features.") from None
    if all(name is None for name in names):
        return list(enumerate(features))
    named = enumerate(zip(names, features, strict=True))
    return [(str(n if name is None else name), feature) for n, (name, feature) in named]


class _GridAxis:
    """Cells end halfway between their labels. `edges` rise, whichever way the labels run."""

    def __init__(self, labels: NDArray[Any], name: str) -> None:
        # A float32 stands for the shortest decimal that gives it.
        values = (labels.astype(str) if labels.dtype == np.float32 else labels).astype(np.float64)
        values = np.unwrap(values, period=TURN)
        self._falls = len(values) > 1 and values[0] > values[-1]
        values = values[::-1] if self._falls else values
        if len(values) < 2 or not (np.diff(values) > 0).all():
            raise ArgumentError(f"regions: a polygon needs two or more sorted labels on {name}.")
        even = np.linspace(values[0], values[-1], len(values))
        slack = max(1e-3 * (even[1] - even[0]), np.finfo(np.float32).eps * np.abs(values).max())
        self.is_even = bool(np.abs(values - even).max() <= slack)
        values = np.pad(even if self.is_even else values, 1, "reflect", reflect_type="odd")
        self.edges = (values[:-1] + values[1:]) / 2

    def window(self, low: float, high: float) -> tuple[int, Floats]:
        """The first of the cells between two places, and their edges."""
        first = max(0, int(self.edges.searchsorted(low, "right")) - 1)
        return first, self.edges[first : self.edges.searchsorted(high) + 1]

    def indices(self, rising: Indices) -> Indices:
        return len(self.edges) - 2 - rising if self._falls else rising


class DegreeGrid:
    def __init__(self, latitudes: Any, longitudes: Any, axes: tuple[int, int]) -> None:
        """The coordinates have `values` and a `name`, and `axes` are their numbers."""
        self._y, self._x = (_GridAxis(c.values, c.name) for c in (latitudes, longitudes))
        self._axes = axes

    def trace(self, geometry: Any, what: str) -> Footprint:
        with needs_extra("geo"):
            import shapely

        polygon, width = _polygon(geometry, what), len(self._x.edges) - 1
        west, south, east, north = polygon.bounds
        first_row, ys = self._y.window(south, north)
        found = [(np.empty(0, np.int64), np.empty(0))]
        for turn in range(-2 * TURN, 3 * TURN, TURN):
            first_column, xs = self._x.window(west + turn, east + turn)
            if len(xs) > 1 and len(ys) > 1:
                moved = shapely.transform(
                    polygon, lambda points, by=turn: points + np.array([by, 0])
                )
                cover = _cover_even if self._x.is_even and self._y.is_even else _cover_uneven
                rows, columns, shares = cover(moved, xs, ys)
                found.append(((first_row + rows) * width + first_column + columns, shares))
        numbers, shares = map(np.concatenate, zip(*found, strict=True))
        numbers, inverse = np.unique(numbers, return_inverse=True)
        shares = np.minimum(np.bincount(inverse, shares), 1)
        if not (touched := shares > _SLIVER * shares.max(initial=0)).any():
            xs, ys = self._x.edges, self._y.edges
            raise ArgumentError(
                f"{what} lies outside the grid: it spans longitudes {west:g} to {east:g} and "
                f"latitudes {south:g} to {north:g}, and the grid {xs[0]:g} to {xs[-1]:g} and "
                f"{ys[0]:g} to {ys[-1]:g}."
            )
        rows, columns = np.divmod(numbers[touched], width)
        cells = {self._axes[0]: self._y.indices(rows), self._axes[1]: self._x.indices(columns)}
        axes = tuple(sorted(cells))
        return Footprint(axes, tuple(cells[axis] for axis in axes), shares[touched])


def _cover_even(polygon: Any, xs: Floats, ys: Floats) -> tuple[Indices, Indices, Floats]:
    with needs_extra("geo"):
        from exactextract import exact_extract
        from exactextract.raster import NumPyRasterSource

    height, width = len(ys) - 1, len(xs) - 1
    raster = NumPyRasterSource(np.zeros((height, width), np.int8), xs[0], ys[0], xs[-1], ys[-1])
    feature = {"type": "Feature", "geometry": polygon.__geo_interface__}
    [result] = exact_extract(raster, feature, ["cell_id", "coverage"])
    rows, columns = np.divmod(np.asarray(result["properties"]["cell_id"], np.int64), width)
    return height - 1 - rows, columns, np.asarray(result["properties"]["coverage"], np.float64)


def _cover_uneven(polygon: Any, xs: Floats, ys: Floats) -> tuple[Indices, Indices, Floats]:
    """exactextract knows only even grids, and those of many climate models are Gaussian."""
    import shapely

    shapely.prepare(polygon)
    shares = np.zeros((len(ys) - 1, len(xs) - 1))
    for row in range(len(shares)):
        cells = shapely.box(xs[:-1], ys[row], xs[1:], ys[row + 1])
        shares[row] = inside = shapely.contains_properly(polygon, cells)
        cut = shapely.intersects(polygon, cells) & ~inside
        shares[row, cut] = shapely.area(shapely.intersection(polygon, cells[cut])) / shapely.area(
            cells[cut]
        )
    rows, columns = np.nonzero(shares)
    return rows, columns, shares[rows, columns]


def _polygon(geometry: Any, what: str) -> Any:
    import shapely
    import shapely.geometry

    try:
        is_ready = isinstance(geometry, shapely.Geometry)
        found = shapely.force_2d(geometry if is_ready else shapely.geometry.shape(geometry))
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        shapely.errors.ShapelyError,
    ) as error:
        raise ArgumentError(f"{what} is not a valid polygon: {error}") from None
    if found.is_empty:
        raise ArgumentError(f"{what} is an empty polygon.")
    parts = shapely.get_parts(shapely.get_parts(found))
    if other := next((part.geom_type for part in parts if part.geom_type != "Polygon"), None):
        raise ArgumentError(f"{what} holds a {other}, and only a polygon covers cells.")
    west, south, east, north = found.bounds
    if not (max(-west, east) <= 2 * TURN and max(-south, north) <= _MAX_LATITUDE):
        raise ArgumentError(
            f"{what} is not in degrees of longitude and latitude, in that order: it spans x from "
            f"{west:g} to {east:g} and y from {south:g} to {north:g}."
        )
    parts = [_in_one_piece(part, what) for part in parts if not part.is_empty]
    for part in parts:
        if not part.is_valid:
            raise ArgumentError(f"{what} is an invalid polygon: {shapely.is_valid_reason(part)}.")
    if found.geom_type == "GeometryCollection":  # Its members may overlap.
        return shapely.union_all(parts)
    if not (whole := shapely.MultiPolygon(parts)).is_valid:
        raise ArgumentError(f"{what} is an invalid polygon: {shapely.is_valid_reason(whole)}.")
    return whole


def _in_one_piece(polygon: Any, what: str) -> Any:
    """An outline that steps from 170° to -170° may cross the antimeridian, or span the globe.

    It crosses if it would otherwise cut itself, or run clockwise, against GeoJSON's rule.
    """
    import shapely

    xs = shapely.get_coordinates(polygon.exterior)[:, 0]
    steps = np.abs(np.diff(xs))
    is_long = (steps > _LONG_EDGE) & (steps < TURN)
    if not is_long.any() or abs(np.unwrap(xs, period=TURN)[-1] - xs[0]) > TURN / 2:
        return polygon
    if polygon.is_valid and polygon.exterior.is_ccw:
        warnings.warn(
            f"{what} has an edge of {steps[is_long][0]:g}° and runs anticlockwise, so it is taken "
            "to span the globe. To cross the antimeridian, let its longitudes go on, as from 170 "
            "to 190.",
            stacklevel=2,
        )
        return polygon
    west = np.unwrap(xs, period=TURN).min() - 1e-6
    return shapely.transform(
        polygon, lambda p: p - np.array([TURN, 0]) * ((p[:, :1] - west) // TURN)
    )
