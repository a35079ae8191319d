"""Find the stored array whose values a DataArray still has.

Encodings and attributes survive slicing and arithmetic, so they prove nothing. The chain of lazy
wrappers around the data does, and any link that is not known here means "no".
"""

from typing import Any

import numpy as np
import xarray as xr

from shardwise.array import Array, stored_of
from shardwise.format.cf import Decoding, decoding_of
from shardwise.opening import open_array

_TRANSPARENT = (
    "ImplicitToExplicitIndexingAdapter",
    "MemoryCachedArray",
    "CopyOnWriteArray",
    "NativeEndiannessArray",
)


def stored_original(labelled: xr.DataArray | xr.Variable) -> Array | None:
    """None if the DataArray was sliced, loaded, changed, or not decoded in the usual way."""
    link: Any = _below_dask(getattr(labelled, "variable", labelled)._data)
    steps: dict[str, dict[str, Any]] = {}
    while (kind := type(link).__name__) not in ("ZarrArrayWrapper", "StoredValues"):
        if kind == "_ElementwiseFunctionArray":
            name = getattr(getattr(link.func, "func", None), "__name__", "")
            if name in steps or name not in ("_apply_mask", "_scale_offset_decoding", "asarray"):
                return None
            steps[name] = link.func.keywords
        elif kind == "LazilyIndexedArray":
            if not all(map(_is_whole, link.key.tuple, link.array.shape)):
                return None
        elif kind not in _TRANSPARENT:
            return None
        link = link.array
    array = open_array(link.array if kind == "StoredValues" else link.get_array())
    return array if _decodes_alike(steps, decoding_of(stored_of(array)), array.dtype) else None


def _below_dask(data: Any) -> Any:
    """What a Dask array was made from, if nothing else has been done to it."""
    layers = getattr(getattr(data, "dask", None), "layers", None)
    if layers is None:
        return data
    key = f"original-{data.name}"
    return layers[key][key] if layers.keys() == {key, data.name} else None


def _is_whole(key: Any, length: int) -> bool:
    return isinstance(key, slice) and range(length)[key] == range(length)


def _decodes_alike(steps: dict[str, dict[str, Any]], ours: Decoding, dtype: np.dtype[Any]) -> bool:
    packing = steps.get("_scale_offset_decoding", {})
    scale, offset = packing.get("scale_factor"), packing.get("add_offset")
    markers = steps.get("_apply_mask", {}).get("encoded_fill_values", ())
    return (
        np.dtype(steps.get("asarray", {}).get("dtype", dtype)).name == ours.dtype
        and (1 if scale is None else scale, offset or 0) == (ours.scale, ours.offset)
        and {np.asarray(marker).item() for marker in markers} == set(ours.missing)
    )
