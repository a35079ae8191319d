"""An image as its source describes it, and the OME-Zarr dataset that such images become."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from posixpath import join

import numpy as np

from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.format import ome
from shardwise.format.cf import with_mark
from shardwise.format.documents import Document
from shardwise.ome.calibration import Calibration, image_keys, padded
from shardwise.ome.windows import sample_windows
from shardwise.sources.joined import Arranged, Merged

SAMPLES = "s"  # The values of one pixel, such as red, green and blue. They count as channels.
UNNAMED = "?"
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class SourceImage:
    """One scene, position or series, with its axes in the source's own order.

    An axis is one of t, c, z, y and x, `SAMPLES`, `UNNAMED`, or a word such as "wavelength". An
    image needs no y or x, and may have axes of length 1.
    """

    where: str  # What messages call it: as a rule, the path of its file.
    levels: Sequence[Cells]  # The full resolution first. They all have the same axes.
    axes: Sequence[str]
    calibration: Calibration = field(default_factory=Calibration)
    name: str = ""
    missing: float | None = None  # The value of cells that hold no measurement.
    attributes: Document = field(default_factory=dict)  # Of its group, beside "ome".
    is_thumbnail: bool = False  # Or a slide's label. Those are left out of a stack of files.
    is_interleaved: bool = False  # The source's own order has the third axis from the end last.


@dataclass(frozen=True)
class ImageFile:
    """What the reader of an image format makes of one file."""

    images: Sequence[SourceImage]
    attributes: Document = field(default_factory=dict)  # Of the root group, beside "ome".
    members: Sequence[str] = ()  # If the file stands for a set, the paths of all files of that.
    # A quicker reader for other files. It takes those that differ from this one only in values.
    read_twin: "Callable[[str], ImageFile | None] | None" = None

    def read_next(self, path: str, read: "Callable[[str], ImageFile]") -> "ImageFile":
        """Another file of the same acquisition, of which only the images count."""
        return (self.read_twin and self.read_twin(path)) or read(path)


def images_dataset(images: Sequence[SourceImage], attributes: Document | None = None) -> Dataset:
    """One image lies at the root. Several are numbered, as bioformats2raw lays them out."""
    arrays: dict[str, ArrayNode] = {}
    groups = series_groups(len(images))
    for path, image in zip(series_paths(len(images)), images, strict=True):
        placed = in_ome_order(image)
        groups[path], levels = image_nodes(with_windows([placed])[0]) if placed else _plain(image)
        arrays |= {join(path, str(n)): level for n, level in enumerate(levels)}
    groups[""] |= attributes or {}
    return Dataset(arrays, dict(sorted(groups.items())))


def series_paths(count: int) -> list[str]:
    return list(map(str, range(count))) if count > 1 else [""]


def series_groups(count: int) -> dict[str, Document]:
    """The attributes of the groups that list several images."""
    layout: dict[str, Document] = {
        "": {"bioformats2raw.layout": 3},
        "OME": {"series": series_paths(count)},
    }
    return {path: ome.with_keys({}, keys) for path, keys in layout.items()} if count > 1 else {}


def image_nodes(image: SourceImage) -> tuple[Document, list[ArrayNode]]:
    """The attributes of the group, and the levels, of an image that is in OME's order."""
    shapes, dtype = [level.shape for level in image.levels], image.levels[0].dtype
    keys = image_keys(image.axes, shapes, dtype, image.calibration, image.name)
    return image.attributes | {"ome": keys}, _nodes(image, tuple(image.axes), {})


def without_single_axes(image: SourceImage) -> SourceImage:
    """Only y and x may have a length of 1."""
    lengths = image.levels[0].shape
    kept = [n for n, axis in enumerate(image.axes) if lengths[n] != 1 or axis in ("y", "x")]
    return arranged(image, kept, [image.axes[n] for n in kept])


def in_ome_order(image: SourceImage) -> SourceImage | None:
    """With some of the axes t, c and z, and then y and x. None if it has too many for that."""
    if (names := ome_names(image)) is None:
        return None
    for axis, name in zip(image.axes, names, strict=True):
        if axis not in (name, SAMPLES, UNNAMED):
            warnings.warn(f"{image.where}: its {axis} axis becomes {name}.", stacklevel=2)
    if list(image.axes[-3:]) == [UNNAMED, "y", "x"]:
        *_, depth, height, width = shape = image.levels[0].shape
        if 1 < width <= _FEW_CHANNELS and min(depth, height) > 4 * _FEW_CHANNELS:
            warnings.warn(
                f"{image.where} has the shape {shape}, and its last axis is taken for x. If that "
                "holds channels, give axes that end in yxc.",
                stacklevel=2,
            )
    order: list[int | None] = []
    for wanted in ome.AXIS_ORDER:
        found = [n for n, name in enumerate(names) if name == wanted]
        found.sort(key=lambda n: image.axes[n] == SAMPLES)
        order += found or [None] * (wanted in "yx")
    axes = [name for name in ome.AXIS_ORDER for _ in range(max(names.count(name), name in "yx"))]
    image = arranged(image, order, axes)
    while axes.count("c") > 1:
        axes.pop(at := axes.index("c"))
        image = replace(image, levels=[Merged(level, at) for level in image.levels], axes=[*axes])
    return image


def with_windows(images: Sequence[SourceImage], sampled: int = 6) -> list[SourceImage]:
    """Give images in OME's order the same channels, with windows from up to `sampled` of them."""
    first = images[0]
    axis = first.axes.index("c") if "c" in first.axes else None
    count = 1 if axis is None else first.levels[0].shape[axis]
    channels = padded(first.calibration.channels, count)
    if not all(channel.window for channel in channels):
        sample = [image.levels[-1] for image in images[:: -(-len(images) // sampled)]]
        windows = sample_windows(sample, axis, first.missing)
        channels = [
            replace(c, window=c.window or w) for c, w in zip(channels, windows, strict=True)
        ]
    return [replace(i, calibration=replace(i.calibration, channels=channels)) for i in images]


def ome_names(image: SourceImage) -> list[str] | None:
    """Axes that OME-Zarr has no name for become z, then t, then c, as far as those are free."""
    known = ["c" if a == SAMPLES else a if a in set(ome.AXIS_ORDER) else None for a in image.axes]
    free = [name for name in "ztc" if name not in known][: known.count(None)]
    if len(free) < known.count(None) or max(map(known.count, "tzyx")) > 1:
        return None
    guesses = iter(sorted(free, key=ome.AXIS_ORDER.index))
    return [name or next(guesses) for name in known]


def arranged(image: SourceImage, order: Sequence[int | None], axes: list[str]) -> SourceImage:
    if list(order) == list(range(len(image.axes))):
        return replace(image, axes=[*axes])
    levels = [Arranged(level, tuple(order)) for level in image.levels]
    return replace(image, levels=levels, axes=[*axes])


def _plain(image: SourceImage) -> tuple[Document, list[ArrayNode]]:
    warnings.warn(
        f"{image.where}: OME-Zarr has no room for the axes {', '.join(image.axes)}, so they are "
        "kept in a plain array.",
        stacklevel=2,
    )
    return dict(image.attributes), _nodes(image, None, {"axes": list(image.axes)})


def _nodes(
    image: SourceImage, names: tuple[str, ...] | None, attributes: Document
) -> list[ArrayNode]:
    fill = None
    if image.missing is not None:
        mark = np.array(image.missing, image.levels[0].dtype)
        attributes, fill = with_mark(attributes, mark), mark[()]
    return [ArrayNode(level, fill, names, attributes) for level in image.levels]
