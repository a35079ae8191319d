"""Fast, safe reading and writing of very large arrays in sharded Zarr v3.

Start with `open` or `create_array`, or with `convert` for a file of another format. `CropLoader`
reads crops for training, `map_tiles` and `segment` process an image in tiles, `ImageStream` stores
a camera's frames, and `build_stats` makes means quick. `help()` of each has an example.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.integrations.xarray import offer_accessor

if TYPE_CHECKING:
    from shardwise.array import Array as Array
    from shardwise.creation import create_array as create_array
    from shardwise.crops.loader import CropLoader as CropLoader
    from shardwise.errors import CorruptDataError as CorruptDataError
    from shardwise.errors import ShardwiseError as ShardwiseError
    from shardwise.group import Group as Group
    from shardwise.group import create_group as create_group
    from shardwise.integrations.dask import to_dask as to_dask
    from shardwise.integrations.xarray.write_dataset import write_dataset as write_dataset
    from shardwise.integrations.zarr import CodecPipeline as CodecPipeline
    from shardwise.layout.report import plan_layout as plan_layout
    from shardwise.ome.build_pyramid import build_pyramid as build_pyramid
    from shardwise.ome.open_levels import open_levels as open_levels
    from shardwise.opening import open as open
    from shardwise.opening import open_array as open_array
    from shardwise.opening import open_group as open_group
    from shardwise.sources import open_source as open_source
    from shardwise.stats.build.build_stats import build_stats as build_stats
    from shardwise.stats.query.open_stats import open_stats as open_stats
    from shardwise.streams.image_stream import ImageStream as ImageStream
    from shardwise.tiles.map_tiles import map_tiles as map_tiles
    from shardwise.tiles.segment import segment as segment
    from shardwise.tiles.tiling import Tiling as Tiling
    from shardwise.tiles.writer import TileWriter as TileWriter
    from shardwise.tools.convert import convert as convert
    from shardwise.tools.export import export as export
    from shardwise.tools.pack import pack as pack
    from shardwise.tools.reshard import reshard as reshard
    from shardwise.tools.verify import verify as verify
    from shardwise.viewer import serve as serve

# Each public name with its module, which is imported on first use to keep `import` quick.
_MODULES = {
    "Array": "array",
    "CodecPipeline": "integrations.zarr",
    "CorruptDataError": "errors",
    "CropLoader": "crops.loader",
    "Group": "group",
    "ImageStream": "streams.image_stream",
    "ShardwiseError": "errors",
    "TileWriter": "tiles.writer",
    "Tiling": "tiles.tiling",
    "build_pyramid": "ome.build_pyramid",
    "build_stats": "stats.build.build_stats",
    "convert": "tools.convert",
    "create_array": "creation",
    "create_group": "group",
    "export": "tools.export",
    "map_tiles": "tiles.map_tiles",
    "open": "opening",
    "open_array": "opening",
    "open_group": "opening",
    "open_levels": "ome.open_levels",
    "open_source": "sources",
    "open_stats": "stats.query.open_stats",
    "pack": "tools.pack",
    "plan_layout": "layout.report",
    "segment": "tiles.segment",
    "reshard": "tools.reshard",
    "serve": "viewer",
    "to_dask": "integrations.dask",
    "verify": "tools.verify",
    "write_dataset": "integrations.xarray.write_dataset",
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
