"""Files of an image format that no pattern places: one file, one set, or a stack of files."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.errors import ArgumentError
from shardwise.sources.image import UNNAMED, ImageFile, SourceImage, ome_names, without_single_axes
from shardwise.sources.joined import Arranged, Joined
from shardwise.sources.name_order import warn_of_other_axes


def read_stack(paths: list[str], read: Callable[[str], ImageFile], is_named: bool) -> ImageFile:
    """Several files are stacked along a new axis, unless the first one already joins them.

    `is_named` says that the user names that axis, so the files' names need not fit it.
    """
    first = read(paths[0])
    if set(map(os.path.realpath, [paths[0], *first.members])) >= set(map(os.path.realpath, paths)):
        return first
    files = [first, *(first.read_next(path, read) for path in paths[1:])]
    image = stacked(images := list(map(only_image, files, paths)))
    if not is_named:
        warn_of_other_axes(list(map(Path, paths)), _new_axis(image))
        _warn_of_other_channels(images)
    if more := [f for f in files if len(f.images) > 1 or len(f.images[0].levels) > 1]:
        warnings.warn(
            f"Thumbnails and coarser levels, as in {more[0].images[0].where}, are left out of the "
            "stack.",
            stacklevel=2,
        )
    return ImageFile([image], first.attributes)


def _new_axis(image: SourceImage) -> str:
    return (ome_names(image) or [UNNAMED])[0]


def stacked(images: Sequence[SourceImage]) -> SourceImage:
    """The full resolutions of like images, along a new first axis that has no name."""
    first, *_ = images = list(map(without_single_axes, images))
    for image in images:
        check_alike(image, first)
    warn_of_other_steps(images)
    order = (None, *range(len(first.axes)))
    cells = Joined([Arranged(image.levels[0], order) for image in images], 0)
    return replace(first, levels=[cells], axes=[UNNAMED, *first.axes], name="")


def only_image(file: ImageFile, path: str) -> SourceImage:
    """The image that a file adds to a stack."""
    images = [image for image in file.images if not image.is_thumbnail] or file.images
    if len(images) > 1:
        raise ArgumentError(
            f"Cannot stack {path} with other files, since it holds {len(images)} images. "
            "Convert it by itself."
        )
    if file.members and set(map(os.path.realpath, file.members)) != {os.path.realpath(path)}:
        raise ArgumentError(
            f"Cannot stack {path} with other files, since it is part of a set that does not have "
            "them all. Convert it by itself, which takes in its whole set."
        )
    return without_single_axes(images[0])


def check_alike(image: SourceImage, first: SourceImage) -> None:
    if _kind(image) != _kind(first):
        raise ArgumentError(
            f"Cannot stack {image.where}, which is {_summary(image)}, "
            f"with {first.where}, which is {_summary(first)}."
        )


def warn_of_other_steps(images: Sequence[SourceImage]) -> None:
    first = images[0]
    if odd := [i.where for i in images if i.calibration.steps != first.calibration.steps]:
        warnings.warn(
            f"{odd[0]} has another pixel size; that of {first.where} is kept.", stacklevel=2
        )
    if odd := [i.where for i in images if _mark(i) != _mark(first)]:
        warnings.warn(
            f"{odd[0]} marks missing values otherwise than {first.where}, whose mark "
            f"({first.missing}) is kept. Other marks count as measurements, in coarser levels too.",
            stacklevel=2,
        )


def _warn_of_other_channels(images: Sequence[SourceImage]) -> None:
    names = [[channel.label for channel in image.calibration.channels] for image in images]
    for image, own in zip(images, names, strict=True):
        if any(own) and any(names[0]) and own != names[0]:
            warnings.warn(
                f"{image.where} has the channels {own}, yet is stacked with {images[0].where}, "
                f"whose names {names[0]} are kept. To keep them apart, give a pattern with {{c}}.",
                stacklevel=2,
            )
            return


def _mark(image: SourceImage) -> str | None:
    """As text, so that NaN equals NaN."""
    return None if image.missing is None else str(image.levels[0].dtype.type(image.missing))


def _kind(image: SourceImage) -> object:
    return image.levels[0].shape, image.levels[0].dtype, list(image.axes)


def _summary(image: SourceImage) -> str:
    return f"{image.levels[0].shape} {image.levels[0].dtype} with axes {', '.join(image.axes)}"
