"""Fast, safe reading and writing of very large arrays in sharded Zarr v3."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.integrations.xarray_hook import offer_accessor

if TYPE_CHECKING:
    from shardwise.array import Array as Array
    from shardwise.conversion.convert import convert as convert
    from shardwise.conversion.pack import pack as pack
    from shardwise.conversion.pyramids import build_pyramid as build_pyramid
    from shardwise.conversion.verify import verify as verify
    from shardwise.creation import create_array as create_array
    from shardwise.errors import CorruptDataError as CorruptDataError
    from shardwise.errors import ShardwiseError as ShardwiseError
    from shardwise.format.planner import plan_layout as plan_layout
    from shardwise.group import Group as Group
    from shardwise.group import create_group as create_group
    from shardwise.integrations.dask_arrays import to_dask as to_dask
    from shardwise.integrations.levels import open_levels as open_levels
    from shardwise.integrations.xarray_writer import write_dataset as write_dataset
    from shardwise.integrations.zarr_pipeline import CodecPipeline as CodecPipeline
    from shardwise.opening import open as open
    from shardwise.opening import open_array as open_array
    from shardwise.opening import open_group as open_group
    from shardwise.stats.build import build_stats as build_stats
    from shardwise.stats.opening import open_stats as open_stats
    from shardwise.tiles.loader import CropLoader as CropLoader
    from shardwise.tiles.mapping import map_tiles as map_tiles
    from shardwise.tiles.tiling import Tiling as Tiling
    from shardwise.tiles.writer import TileWriter as TileWriter

# Each public name with its module, which is imported on first use to keep `import` quick.
_MODULES = {
    "Array": "array",
    "CodecPipeline": "integrations.zarr_pipeline",
    "CorruptDataError": "errors",
    "CropLoader": "tiles.loader",
    "Group": "group",
    "ShardwiseError": "errors",
    "TileWriter": "tiles.writer",
    "Tiling": "tiles.tiling",
    "build_pyramid": "conversion.pyramids",
    "build_stats": "stats.build",
    "convert": "conversion.convert",
    "create_array": "creation",
    "create_group": "group",
    "map_tiles": "tiles.mapping",
    "open": "opening",
    "open_array": "opening",
    "open_group": "opening",
    "open_levels": "integrations.levels",
    "open_stats": "stats.opening",
    "pack": "conversion.pack",
    "plan_layout": "format.planner",
    "to_dask": "integrations.dask_arrays",
    "verify": "conversion.verify",
    "write_dataset": "integrations.xarray_writer",
}

__all__ = list(_MODULES)

offer_accessor()
del offer_accessor


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"shardwise.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
