"""`xr.open_dataset(path, engine="shardwise")`.

xarray loads this entry point for all of its users, so all else is imported only when it is chosen.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class Backend(BackendEntrypoint):
    description = "Open Zarr v2 and v3 groups with shardwise"
    supports_groups = True
    open_dataset_parameters = (
        *("filename_or_obj", "mask_and_scale", "decode_times", "concat_characters"),
        *("decode_coords", "drop_variables", "use_cftime", "decode_timedelta"),
    )

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        **arguments: Any,
    ) -> xr.Dataset:
        from shardwise.integrations.xarray.open_lazily import open_groups

        arguments["drop_variables"] = drop_variables
        [dataset] = open_groups(filename_or_obj, deep=False, **arguments).values()
        return dataset

    def open_groups_as_dict(self, filename_or_obj: Any, **arguments: Any) -> dict[str, xr.Dataset]:
        from shardwise.integrations.xarray.open_lazily import open_groups

        return open_groups(filename_or_obj, deep=True, **arguments)

    def open_datatree(self, filename_or_obj: Any, **arguments: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **arguments))
