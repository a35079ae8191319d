"""A user's corrections, for sources that are read as arrays or as OME-Zarr and not as images."""

import copy
from dataclasses import replace
from functools import partial
from posixpath import join

from shardwise.copying.any_array import stored_behind
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import ArgumentError
from shardwise.format import ome
from shardwise.format.documents import Document
from shardwise.ome.calibration import Calibration, channel_keys
from shardwise.ome.plan_levels import owner_of
from shardwise.ome.units import Quantity
from shardwise.ome.windows import missing_of
from shardwise.sources import fingerprints
from shardwise.sources.corrections import Corrections
from shardwise.sources.image import SourceImage, images_dataset, in_ome_order

_LETTERS = {letter: letter for letter in ome.AXIS_ORDER} | {"time": "t", "channel": "c"}


def corrected(
    dataset: Dataset, corrections: Corrections, where: str, stated: Calibration | None = None
) -> Dataset:
    """A source of one array becomes an image, of which it may have `stated` something."""
    if not corrections:
        return dataset
    images = {p: i for p, a in dataset.groups.items() if (i := ome.read_image(a, join(where, p)))}
    if images:
        return _with_corrected_images(dataset, images, corrections, where)
    if len(dataset.arrays) != 1:
        raise ArgumentError(
            f"axes, scale and channels describe an image, and {where} holds "
            f"{len(dataset.arrays)} arrays. Give one of them as the source."
        )
    return _as_image(dataset, corrections, where, stated or Calibration())


def with_ome_axes(dataset: Dataset) -> Dataset:
    """A bare array whose names are OME's letters, in any case and order, gets OME's own."""
    node = dataset.arrays.get("")
    letters = [str(name).lower() for name in (node and node.dimension_names) or ()]
    if not node or not {"y", "x"} <= set(letters) <= set(ome.AXIS_ORDER):
        return dataset
    if not (image := in_ome_order(SourceImage(dataset.where, [node.cells], letters))):
        return dataset
    node = replace(node, cells=image.levels[0], dimension_names=tuple(image.axes))
    return _with_cells_of(dataset, {"": node})


def letter_of(name: object) -> str:
    """The one of t, c, z, y and x that a dimension's name means, or ""."""
    return _LETTERS.get(str(name).lower(), "")


def _as_image(
    dataset: Dataset, corrections: Corrections, where: str, stated: Calibration
) -> Dataset:
    ((path, node),) = dataset.arrays.items()
    corrections.check_rank(node.cells.shape, where)
    axes = corrections.axes or _named_axes(node, where)
    image = SourceImage(where, [node.cells], axes, stated, missing=missing_of(node))
    made = images_dataset([replace(corrections, axes=axes).applied(image)], dataset.groups.get(""))
    level = replace(made.arrays["0"], fill_value=node.fill_value, attributes=node.attributes)
    files = {join("0" * (not path), name): file for name, file in dataset.files.items()}
    return replace(_with_cells_of(dataset, {"0": level}), groups=made.groups, files=files)


def _with_cells_of(dataset: Dataset, arrays: dict[str, ArrayNode]) -> Dataset:
    """A stored array that is rearranged no longer shows to the job, and so needs a fingerprint."""
    (old,), (new,) = dataset.arrays.values(), arrays.values()
    if (stored := stored_behind(old.cells)) and not stored_behind(new.cells):
        dataset = replace(dataset, fingerprint=partial(fingerprints.of_stored, stored))
    return replace(dataset, arrays=arrays)


def _named_axes(node: ArrayNode, where: str) -> tuple[str, ...]:
    names = node.dimension_names or (("y", "x") if len(node.cells.shape) == 2 else ())
    axes = tuple(map(letter_of, names))
    if not axes or not all(axes) or len(set(axes)) < len(axes):
        raise ArgumentError(
            f"{where} has the shape {tuple(node.cells.shape)} and does not say which of t, c, z, y "
            "and x its axes are. Name them with axes."
        )
    return axes


def _with_corrected_images(
    dataset: Dataset, images: dict[str, ome.Image], corrections: Corrections, where: str
) -> Dataset:
    """Only metadata changes. A label follows its image, and a level the full resolution."""
    arrays, groups = dict(dataset.arrays), dict(dataset.groups)
    for path, image in images.items():
        owner, place = owner_of(path, images), join(where, path).rstrip("/")
        if ome.version_of(groups[path]) != ome.VERSION:
            raise ArgumentError(f"{place} is not OME-Zarr {ome.VERSION}, so it is not corrected.")
        members = [ome.member_path(path, level.path) for level in image.levels]
        cells = arrays[members[0]].cells
        names = _renamed(images[owner], corrections, place)
        letters = [names.get(name, name) for name in image.names]
        stated = _steps(images[owner], names)
        corrections.check_steps(names.values(), place)
        own = corrections if owner == path else replace(corrections, labels=None)
        count = cells.shape[letters.index("c")] if "c" in letters else 1
        calibration = own.calibrated(Calibration(stated), count, place)
        own.warn_of_moved_labels([shown.name for shown in ome.read_channels(groups[path])], where)
        attributes = groups[path] = copy.deepcopy(groups[path])
        _rescale(ome.multiscales_of(attributes)[0], image, letters, stated, calibration)
        keys = attributes["ome"]
        if len(ome.read_channels(attributes)) != count:
            keys.pop("omero", None)
        keys |= {} if "omero" in keys else channel_keys(calibration.channels, cells.dtype)
        for number, channel in enumerate(calibration.channels):
            keys["omero"]["channels"][number]["label"] = channel.label
        arrays |= {m: replace(arrays[m], dimension_names=tuple(letters)) for m in members}
    return replace(dataset, arrays=arrays, groups=groups)


def _renamed(image: ome.Image, corrections: Corrections, where: str) -> dict[str, str]:
    """The new name of each axis, by its old one."""
    axes = corrections.axes or [letter_of(name) or name for name in image.names]
    is_in_order = list(axes) == [letter for letter in ome.AXIS_ORDER if letter in axes]
    if corrections.axes and (len(axes) != len(image.names) or not is_in_order):
        raise ArgumentError(
            f"axes: {where} is OME-Zarr with the axes {image.names}, so it takes as many names, in "
            f"the order {ome.AXIS_ORDER}. To reorder them, give its first level as the source."
        )
    return dict(zip(image.names, axes, strict=True))


def _steps(image: ome.Image, names: dict[str, str]) -> dict[str, Quantity]:
    """Of the full resolution, for the axes that keep their meaning."""
    return {
        names[axis["name"]]: Quantity(size, axis.get("unit"))
        for axis, size in zip(image.axes, image.levels[0].scale, strict=True)
        if size > 0 and ome.new_axis(names[axis["name"]]).get("type") == axis.get("type")
    }


def _rescale(
    multiscale: Document,
    image: ome.Image,
    letters: list[str],
    old: dict[str, Quantity],
    new: Calibration,
) -> None:
    """The first cell stays where it is, and each level keeps its place on the full resolution."""
    axes, ratios, corner, first = [], [], [], image.levels[0]
    for number, letter in enumerate(letters):
        before, after = old.get(letter), new.steps.get(letter, Quantity(1.0))
        axes.append(ome.new_axis(letter, after.unit))
        ratios.append(after.value / ((before.value if before else first.scale[number]) or 1))
        shift = Quantity(first.translation[number], before and before.unit).to(after.unit)
        corner.append(first.translation[number] * ratios[-1] if shift is None else shift)
    multiscale["axes"] = axes
    multiscale.pop("coordinateTransformations", None)  # `image` has those in its levels.
    for entry, level in zip(multiscale["datasets"], image.levels, strict=True):
        scale = tuple(size * ratio for size, ratio in zip(level.scale, ratios, strict=True))
        along = zip(corner, level.translation, first.translation, ratios, strict=True)
        shifts = tuple(start + (shift - origin) * ratio for start, shift, origin, ratio in along)
        entry |= ome.dump_level(ome.Level(level.path, scale, shifts))
