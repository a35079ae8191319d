"""CAREamics' image stacks, read through our engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from careamics.dataset.image_stack import ZarrImageStack
from careamics.dataset.image_stack.image_utils.image_stack_utils import pad_patch
from careamics.utils.reshape_array import AxesTransform, get_patch_slices, reshape_patch
from numpy.typing import NDArray

from shardwise.errors import ArgumentError
from shardwise.stores import StorageOptions
from shardwise.tiles.images import InputImage, find_images


class ImageStack(ZarrImageStack):  # type: ignore[misc]
    """Only for this base class do regions carry chunks and shards. None of its code runs."""

    def __init__(self, image: InputImage, axes: str) -> None:
        if len(axes) != image.array.ndim:
            raise ArgumentError(
                f"The axes {axes!r} do not fit {image.location}, of shape {image.array.shape}."
            )
        self._image, self._axes = image, axes
        self.data_shape = AxesTransform(axes, image.array.shape).transformed_shape

    @property
    def source(self) -> str:
        return self._image.location

    @property
    def chunks(self) -> Sequence[int]:
        return self._image.array.chunks

    @property
    def shards(self) -> Sequence[int] | None:
        return self._image.array.shards

    @property
    def data_dtype(self) -> np.dtype[Any]:
        return self._image.array.dtype

    @property
    def original_data_shape(self) -> tuple[int, ...]:
        return self._image.array.shape

    @property
    def original_axes(self) -> str:
        return self._axes

    def load(self) -> None:
        """With `in_memory=False`, CAREamics loads and closes a custom stack like a file."""

    def close(self) -> None:
        """Nothing is held."""

    def extract_patch(
        self,
        sample_idx: int,
        channels: Sequence[int] | None,
        coords: Sequence[int],
        patch_size: Sequence[int],
    ) -> NDArray[np.float32]:
        array = self._image.array
        index = get_patch_slices(self._axes, array.shape, sample_idx, channels, coords, patch_size)
        # Outer indexing leaves a list of channels on its own axis.
        cells = array[index] if channels is None else array.oindex[index]
        patch = pad_patch(coords, patch_size, self.data_shape, reshape_patch(cells, self._axes))
        return np.asarray(patch)


def load_stacks(source: Any, axes: str, storage_options: StorageOptions = None) -> list[ImageStack]:
    """Open each image of a source as a stack that CAREamics reads patches from.

    To train or predict with it, pass `loading=careamics.ImageStackLoading(load_stacks)`.

    Args:
        source: An array, a group, or its path or URL, or a list of these. An OME-Zarr image or
            plate gives the largest level of each image, and another group gives every array.
        axes: The arrays' axes in CAREamics' letters, such as "SYX".
        storage_options: Options for the source's URL.

    Examples:
        >>> from shardwise.careamics import load_stacks
        >>> planes = sw.create_array("planes.zarr", data=np.arange(32).reshape(2, 4, 4))
        >>> [stack] = load_stacks("planes.zarr", "SYX")
        >>> stack.extract_patch(1, None, coords=(0, 0), patch_size=(2, 2)).tolist()
        [[[16.0, 17.0], [20.0, 21.0]]]
    """
    sources = source if isinstance(source, list | tuple) else [source]
    return [
        ImageStack(image, axes)
        for each in sources
        for image in find_images(each, storage_options, any_group=True).images
    ]
