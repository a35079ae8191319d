"""A plate, or one well, laid out as one large image."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array
from shardwise.errors import MemberNotFoundError, MetadataError
from shardwise.format.cached import cached_property
from shardwise.format.geometry import ceil_div
from shardwise.format.ome import LABELS, field_paths, shrinkage, well_positions
from shardwise.group import Group, store_of
from shardwise.ome.lazy_views import OPENING_THREADS, Mosaic
from shardwise.ome.stored_image import Pyramid, image_of, label_names, open_pyramid
from shardwise.opening import open_array, open_group
from shardwise.threads import map_all, run_all


class _Well(NamedTuple):
    row: int
    column: int
    fields: list[str]  # By their paths from the plate.
    shape: tuple[int, ...]  # Of the first field.


class Plate:
    """Wells lie in their rows and columns, and a well's fields in a grid within it.

    Opening looks at the first field of each well, to size the grid. Others wait until read.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._wells = group, _read_wells(group)
        if not self._wells:
            raise MetadataError(f"{store_of(group)} holds no well with an image.")
        self._firsts = [well.fields[0] for well in self._wells]
        self._fields = [field for well in self._wells for field in well.fields]
        self._places = _places(self._wells)
        self._model = open_pyramid(open_group(group[self._firsts[0]]))
        self._largest = np.max([well.shape for well in self._wells], axis=0)
        # Whole cells of the coarsest level, so that every level puts a field at the same spot.
        coarsest = _factors(self._model)[-1]
        self._pitch = np.ceil(self._largest[-2:] / coarsest) * coarsest

    def label_names(self) -> list[str]:
        return list(self._labelled)

    def open_image(self) -> Pyramid:
        return self._laid_out(self._model, "", self._largest[:-2].tolist())

    def open_labels(self, name: str) -> Pyramid:
        if name not in self._labelled:
            raise MemberNotFoundError(
                f"{store_of(self._group)} has no labels {name!r}; it has {self.label_names()}."
            )
        model = open_pyramid(open_group(self._group[f"{self._labelled[name]}/{LABELS}/{name}"]))
        # Wells may differ in depth. Labels that are as deep as their image follow it in that.
        lengths = dict(zip(self._model.image.names, self._largest.tolist(), strict=True))
        [well] = [well for well in self._wells if well.fields[0] == self._labelled[name]]
        own = dict(zip(self._model.image.names, well.shape, strict=True))
        leading = zip(model.image.names[:-2], model.arrays[0].shape, strict=False)
        depths = [lengths[axis] if own.get(axis) == n else n for axis, n in leading]
        # One field's colours say nothing of the labels in the others.
        return self._laid_out(replace(model, attributes={}), f"/{LABELS}/{name}", depths)

    @cached_property
    def _labelled(self) -> dict[str, str]:
        """For each name of labels, the first field that has them."""

        def look(field: str) -> list[str]:
            return label_names(open_group(self._group[field]))

        found: dict[str, str] = {}
        all_names = map_all(look, self._firsts, OPENING_THREADS)
        for field, names in zip(self._firsts, all_names, strict=True):
            for name in names:
                found.setdefault(name, field)
        return found

    def _laid_out(self, model: Pyramid, suffix: str, depths: list[int]) -> Pyramid:
        finest, base = model.image.levels[0], model.arrays[0].shape
        # Labels may be coarser than their image.
        pitch = self._pitch * self._model.image.levels[0].scale[-2:] / finest.scale[-2:]
        paths, mosaics = [field + suffix for field in self._fields], []
        for level, (array, factors) in enumerate(zip(model.arrays, _factors(model), strict=True)):
            corners = np.rint(self._places * pitch / factors).astype(np.int64)
            room = np.ceil(np.round(pitch / factors, 6)).astype(np.int64)
            room = np.maximum(room, array.shape[-2:])  # Stated scales are often rounded.
            leading = (
                n if depth == full else math.ceil(depth / shrinkage(full, n))
                for depth, full, n in zip(depths, base, array.shape, strict=False)
            )
            shape = (*leading, *(corners.max(axis=0) + room).tolist())
            tiles = _FieldLevels(
                self._group, paths, level, (*shape[:-2], *room.tolist()), array.dtype
            )
            mosaics.append(Mosaic(shape, array.dtype, corners, tuple(room.tolist()), tiles))
        return replace(model, arrays=mosaics)


@dataclass
class _FieldLevels:
    """One level of each field, opened once it is asked for."""

    plate: Group
    paths: list[str]
    level: int
    room: tuple[int, ...]
    dtype: np.dtype[Any]

    def __post_init__(self) -> None:
        self._opened: dict[int, Array | None] = {}

    def __call__(self, number: int) -> Array | None:
        if number not in self._opened:
            self._opened[number] = self._open(self.paths[number])
        return self._opened[number]

    def _open(self, path: str) -> Array | None:
        if not isinstance(field := self.plate.get(path), Group):
            return None
        levels = image_of(field).levels
        if self.level >= len(levels):
            raise MetadataError(
                f"{store_of(field)} has fewer levels than the first field. Open it by itself."
            )
        array = open_array(field[levels[self.level].path])
        fits = array.ndim == len(self.room) and all(np.less_equal(array.shape, self.room))
        if not (fits and np.can_cast(array.dtype, self.dtype)):
            raise MetadataError(
                f"{store_of(array)} is {array.dtype} of shape {array.shape}, and the plate has "
                f"room for {self.dtype} of shape {self.room}. Open this field by itself."
            )
        return array


def _factors(pyramid: Pyramid) -> NDArray[np.float64]:
    """How much each level shrinks the last two axes. Old versions of OME-Zarr state no scales."""
    scales = np.array([level.scale[-2:] for level in pyramid.image.levels])
    if (scales != scales[0]).any():
        return np.asarray(np.round(scales / scales[0], 6))
    shapes = [array.shape[-2:] for array in pyramid.arrays]
    return np.array([list(map(shrinkage, shapes[0], shape)) for shape in shapes])


def _places(wells: list[_Well]) -> NDArray[np.float64]:
    """Each field's row and column, in units of a field. Unused outer wells are left out."""
    most = max(len(well.fields) for well in wells)
    across = math.ceil(math.sqrt(most))
    span = np.array([ceil_div(most, across), across])
    grid = np.array([(well.row, well.column) for well in wells])
    return np.array(
        [
            place * span + divmod(n, across)
            for place, well in zip(grid - grid.min(axis=0), wells, strict=True)
            for n in range(len(well.fields))
        ],
        float,
    )


def _read_wells(group: Group) -> list[_Well]:
    """Those that are listed but not yet written are left out."""
    positions, wells = well_positions(group.attrs, str(store_of(group))), {}

    def read(path: str) -> None:
        if (well := group.get(path) if path else group) is None:
            return
        # Some writers leave out a well's attributes.
        fields = [f"{path}/{name}".lstrip("/") for name in field_paths(well.attrs) or ["0"]]
        if isinstance(first := group.get(fields[0]), Group):
            shape = open_array(first[image_of(first).levels[0].path]).shape
            wells[path] = _Well(*positions[path], fields, shape)

    run_all(read, list(positions), OPENING_THREADS)
    if len({len(well.shape) for well in wells.values()}) > 1:
        raise MetadataError(f"{store_of(group)}: its wells differ in axes. Open each by itself.")
    return [wells[path] for path in positions if path in wells]
