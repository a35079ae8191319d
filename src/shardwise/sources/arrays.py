"""A program's own arrays as sources: NumPy, Dask, xarray, or whatever else can be sliced."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.copying.any_array import as_cells, library_of, names_of
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import needs_extra
from shardwise.format.documents import to_json
from shardwise.ome.calibration import Calibration, Channel
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources import fingerprints
from shardwise.sources.acquisition import time_step
from shardwise.sources.corrections import Corrections
from shardwise.sources.recalibrate import corrected, letter_of


def is_xarray_group(source: Any) -> bool:
    """Whether it is a Dataset or a DataTree."""
    return library_of(source) == "xarray" and hasattr(source, "data_vars")


def open_xarray_group(source: Any, corrections: Corrections) -> Dataset:
    with needs_extra("xarray"):
        from shardwise.sources.xarray.encoding import encode_tree, lazy_values

    dataset = replace(encode_tree(source), data=lazy_values(source))
    return corrected(dataset, corrections, "the dataset")


def open_sliceable(source: Any, corrections: Corrections) -> Dataset:
    is_labelled = library_of(source) == "xarray"
    attributes = to_json(dict(source.attrs)) if is_labelled else {}
    node = ArrayNode(as_cells(source), None, names_of(source), attributes)
    dataset = Dataset({"": node}, data=source)
    values = source.data if is_labelled and source._in_memory else source
    if type(values) is np.ndarray and not values.dtype.hasobject:
        dataset = replace(dataset, fingerprint=partial(fingerprints.of_values, values))
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        warnings.warn(
            "The array's mask is not stored, so masked cells count as measurements. To mark them, "
            "convert its filled(np.nan), or a DataArray with the attribute _FillValue.",
            stacklevel=2,
        )
    if not (coords := getattr(source, "coords", None) if is_labelled else None):
        return corrected(dataset, corrections, "the array")
    if not corrections:
        warnings.warn(
            f"An array has no room for the coordinates {', '.join(map(str, coords))}. To keep "
            "them, convert its to_dataset(), or make it an image with open_source(axes=...).",
            stacklevel=2,
        )
        return dataset
    letters = corrections.axes or map(letter_of, source.dims)
    along = {
        a: coords[name] for a, name in zip(letters, source.dims, strict=False) if name in coords
    }
    return corrected(dataset, corrections, "the array", _calibration(along))


def _calibration(coords: dict[str, Any]) -> Calibration:
    """From a DataArray's coordinates by axis: channels, times, and evenly rising numbers."""
    steps: dict[str, Quantity] = {}
    position = {}
    for axis, coord in coords.items():
        if axis == "t" and coord.dtype.kind in "mM" and coord.size:
            seconds = (coord.values - coord.values[0]) / np.timedelta64(1, "s")
            steps |= time_step(seconds, "the array")
        if axis == "c" or coord.dtype.kind not in "iuf" or coord.size < 2:
            continue
        gaps, unit = np.diff(values := coord.values.astype(float)), coord.attrs.get("units")
        if gaps.mean() > 0 and np.allclose(gaps, gaps.mean(), rtol=1e-3, atol=0):
            steps[axis] = Quantity(float(f"{gaps.mean():.12g}"), unit_name(str(unit)))
            position[axis] = steps[axis]._replace(value=float(values[0]))
        else:
            warnings.warn(
                f"The coordinate {coord.name} does not rise evenly, so the image does not keep it. "
                "To keep it, convert the array's to_dataset().",
                stacklevel=2,
            )
    names = coords["c"].values.tolist() if "c" in coords else []
    return Calibration(steps, position, [Channel(str(name)) for name in names])
