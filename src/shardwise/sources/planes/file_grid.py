"""Cells that lie in many like files, each of which is opened only when it is read."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    blocks_touched,
    box_shape,
    intersect,
    relative_to,
)
from shardwise.sources.corrections import Corrections
from shardwise.sources.image import ImageFile, SourceImage, arranged
from shardwise.sources.stack import check_alike, only_image


@dataclass(frozen=True)
class PlaneOpener:
    """Opens the image of a file, with y and x last. Each must be like the `model`."""

    read: Callable[[str], ImageFile] = field(compare=False)
    corrections: Corrections = field(compare=False)
    model: SourceImage = field(compare=False)
    # Opened files are remembered for one source only, since they may have changed for the next.
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    @classmethod
    def like(cls, path: str, read: Callable[[str], ImageFile], given: Corrections) -> "PlaneOpener":
        file = read(path)
        model = _plane_image(file, path, given)
        return cls(functools.partial(file.read_next, read=read), given, model)

    def __call__(self, path: str) -> SourceImage:
        return _opened(self, path)


@functools.lru_cache(4096)
def _opened(opener: PlaneOpener, path: str) -> SourceImage:
    check_alike(image := _plane_image(opener.read(path), path, opener.corrections), opener.model)
    return image


def _plane_image(file: ImageFile, path: str, corrections: Corrections) -> SourceImage:
    image = corrections.named(only_image(file, path))
    if not {"y", "x"} <= set(image.axes):
        raise ArgumentError(f"{path} has the axes {', '.join(image.axes)}, and so holds no planes.")
    order = [n for n, axis in enumerate(image.axes) if axis not in ("y", "x")]
    order += [image.axes.index("y"), image.axes.index("x")]
    return arranged(image, order, [image.axes[n] for n in order])


@dataclass(frozen=True, eq=False)
class FileGrid:
    """The axes of `paths` come first, but for its last two, along which files lie side by side.

    Where `paths` has None, nothing was acquired and the cells are 0.
    """

    paths: NDArray[np.object_]
    opener: PlaneOpener
    file_shape: Shape
    file_chunks: Shape
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        *stack, rows, columns = self.paths.shape
        *own, height, width = self.file_shape
        return (*stack, *own, rows * height, columns * width)

    @property
    def chunks(self) -> Shape:
        return (*[1] * (self.paths.ndim - 2), *self.file_chunks)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        depth = self.paths.ndim - 2
        block = (*[1] * depth, *self.file_shape)
        out = np.empty(box_shape(box), self.dtype)
        for coords in blocks_touched(box, block) if out.size else ():
            part = intersect(whole := block_box(coords, block), box)
            if (path := self.paths[(*coords[:depth], *coords[-2:])]) is None:
                out[relative_to(part, box)] = 0
                continue
            values = self.opener(path).levels[0][relative_to(part, whole)[depth:]]
            if part == box:
                return np.reshape(values, out.shape)
            out[relative_to(part, box)] = values
        return out
