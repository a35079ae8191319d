"""Give xarray our accessor whichever of the two is imported first, without importing xarray.

xarray has no entry point for accessors, and it loads those for backends only on some paths.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def offer_accessor() -> None:
    if "xarray" in sys.modules:
        _register(sys.modules["xarray"])
    else:
        sys.meta_path.insert(0, _Finder())


def _register(xarray: ModuleType) -> None:
    def accessor(array: Any) -> Any:
        return importlib.import_module("shardwise.integrations.xarray.accessor").Accessor(array)

    # `sys.modules` may also hold None, or a stand-in, for a package.
    if hasattr(xarray, "DataArray") and not hasattr(xarray.DataArray, "shardwise"):
        xarray.register_dataarray_accessor("shardwise")(accessor)


class _Finder:
    """Finds xarray as the other finders do, and has its loader register the accessor."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "xarray":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
