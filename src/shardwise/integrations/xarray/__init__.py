"""Give xarray our accessor whichever of the two is imported first, without importing xarray.

xarray has no entry point for accessors, and it loads those for backends only on some paths.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def offer_accessor() -> None:
    if "xarray" in sys.modules:
        _register(sys.modules["xarray"])
    else:  # An earlier import of shardwise may have left its own.
        others = [finder for finder in sys.meta_path if type(finder).__module__ != __name__]
        sys.meta_path[:] = [_Finder(), *others]


def _register(xarray: ModuleType) -> None:
    def accessor(array: Any) -> Any:
        return importlib.import_module("shardwise.integrations.xarray.accessor").Accessor(array)

    # `sys.modules` may also hold None, or a stand-in, for a package.
    with suppress(AttributeError):
        if not hasattr(xarray.DataArray, "shardwise"):
            xarray.register_dataarray_accessor("shardwise")(accessor)


class _Finder:
    """Finds xarray as the other finders do, and has its loader register the accessor."""

    _is_asking = False  # Another package's finder may in turn ask all others, and so this one.

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "xarray" or self._is_asking or name in sys.modules:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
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
