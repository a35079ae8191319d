"""Fast, safe reading and writing of very large arrays in sharded Zarr v3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.array import Array as Array
    from shardwise.creation import create_array as create_array
    from shardwise.errors import CorruptDataError as CorruptDataError
    from shardwise.errors import ShardwiseError as ShardwiseError
    from shardwise.group import Group as Group
    from shardwise.group import create_group as create_group
    from shardwise.opening import open as open
    from shardwise.opening import open_array as open_array
    from shardwise.opening import open_group as open_group

# Each public name with its module, which is imported on first use to keep `import` quick.
_MODULES = {
    "Array": "array",
    "CorruptDataError": "errors",
    "Group": "group",
    "ShardwiseError": "errors",
    "create_array": "creation",
    "create_group": "group",
    "open": "opening",
    "open_array": "opening",
    "open_group": "opening",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"shardwise.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
