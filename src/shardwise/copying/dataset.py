"""A dataset on its way to Zarr v3, whatever it was read from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape
from shardwise.stores.base import Store


class Cells(Protocol):
    """Values that can be read by box. They pickle, and threads may read them at once."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def chunks(self) -> Shape:
        """The unit of reading: any cell costs the time and memory of its whole chunk."""

    def __getitem__(self, box: Box, /) -> Any: ...


@dataclass(frozen=True)
class ArrayNode:
    cells: Cells  # A `shardwise.Array` if the source is Zarr.
    fill_value: Any = None
    dimension_names: tuple[str | None, ...] | None = None
    attributes: Document = field(default_factory=dict)


@dataclass(frozen=True)
class DerivedNode:
    """An array that is computed from another one of the target, once that is written."""

    parent: str
    shape: Shape
    derive: Callable[[Cells], Cells]
    attributes: Document = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    """Nodes by their path in the target, where the root is ""."""

    arrays: dict[str, ArrayNode]
    groups: dict[str, Document] = field(default_factory=dict)  # The attributes of each.
    derived: dict[str, DerivedNode] = field(default_factory=dict)  # Each after its parent.
    files: dict[str, tuple[Store, str]] = field(default_factory=dict)  # Not Zarr; carried along.
    places: tuple[Store, ...] = ()  # What is read, and so must never be written.
    data: Any = None  # The caller's own array, if that is the source. It may read other places.
    # JSON that changes when the values do, for cells of which `places` and stored arrays tell none.
    fingerprint: Callable[[], object] | None = None
    # For arrays that fields of view tile: the cells of one field, by the number of each such axis.
    fields: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def where(self) -> str:
        """What messages call the source."""
        return str(self.places[0]) if self.places else "the array"
