"""Predict a Zarr image or plate to disk in one call."""

from typing import Any

from careamics import CAREamist, ImageStackLoading
from careamics.lightning.callbacks import PredictionWriterCallback

from shardwise.array import Array
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis, per_axis
from shardwise.format.geometry import Shape
from shardwise.group import Group
from shardwise.integrations.careamics.stacks import ImageStack
from shardwise.integrations.careamics.writer import PredictionWriter
from shardwise.layout.choose import Chunks, Shards
from shardwise.opening import open as open_node
from shardwise.stores import StorageOptions
from shardwise.text import Size
from shardwise.tiles.images import InputImage


class _OwningWriter(PredictionWriter):
    _rivals = "refuse"


def predict(
    careamist: CAREamist,
    source: Any,
    target: Any,
    *,
    tile: PerAxis,
    overlap: PerAxis,
    chunks: Chunks = "auto",
    shards: Shards = "auto",
    axes: str | None = None,
    batch_size: int | None = None,
    memory: Size = "1GB",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array | Group:
    """Predict an array, an OME-Zarr image or a plate in tiles, as `careamist.predict` would.

    This returns the target: a float32 array, or the source's hierarchy with one for each image.

    Args:
        careamist: A trained `careamics.CAREamist`.
        source: An array, an OME-Zarr image, a plate or another group, or its path or URL.
        target: A path or URL, which opens only once it is complete.
        tile: The length of a tile along the model's spatial axes, for all or by axis.
        overlap: The pixels that neighbouring tiles share, given in the same way.
        chunks: The unit of compression and of reading; by default a sharded source's.
        shards: The pixels in one file, or None for a file for each chunk.
        axes: The source's axes in CAREamics' letters, such as "SYX". By default they follow from
            the dimension names, and without names they are the model's own.
        batch_size: The most tiles in a batch. None leaves it to CAREamics.
        memory: The budget for what waits to be written. The model comes on top.
        overwrite: Replace an array, a group or an unfinished run.
        storage_options: Options for the target's URL.
        fsync: Whether writes wait for the disk.
        locking: Whether the job claims its target, and writers take locks.

    Examples:
        Here `careamist` has been trained on 2-D images, so it takes each plane on its own.

        >>> from shardwise.careamics import predict
        >>> noise = np.random.default_rng(0).poisson(100, (2, 48, 48))
        >>> stack = sw.create_array("stack.zarr", data=noise, dimension_names=("z", "y", "x"))
        >>> denoised = predict(careamist, stack, "denoised.zarr", tile=32, overlap=16)
        >>> denoised.shape, denoised.dtype
        ((2, 48, 48), dtype('float32'))
    """
    config = careamist.config.data_config
    writer = _OwningWriter(
        source,
        target,
        chunks=chunks,
        shards=shards,
        memory=memory,
        overwrite=overwrite,
        storage_options=storage_options,
        fsync=fsync,
        locking=locking,
    )
    images = writer.images
    axes = axes or _common_axes(images, config.axes)
    stacks = [ImageStack(image, axes) for image in images]
    spatial = [name for name in "zyx" if name.upper() in axes]

    # predict_to_disk picks the checkpoint and builds the data, but insists on giving its own
    # strategy to `prediction_writer`. It gets a stand-in, which the trainer never calls.
    theirs, careamist.prediction_writer = careamist.prediction_writer, PredictionWriterCallback()
    careamist.trainer.callbacks.append(writer)
    try:
        careamist.predict_to_disk(
            stacks,
            tile_size=_lengths(tile, spatial, "tile", least=1),
            tile_overlap=_lengths(overlap, spatial, "overlap", least=0),
            batch_size=batch_size,
            axes=axes,
            output_axes=_output_axes(axes, config.axes, config.target_axes),
            data_type="custom",
            in_memory=False,
            loading=ImageStackLoading(lambda source, axes: source),
        )
    except BaseException as error:
        writer.on_exception(None, None, error)  # Lightning does not call it for every failure.
        raise
    finally:
        careamist.trainer.callbacks.remove(writer)
        careamist.prediction_writer = theirs
    return open_node(target, "r+", storage_options=storage_options, fsync=fsync, locking=locking)


def _lengths(value: PerAxis, names: list[str], what: str, least: int) -> Shape:
    lengths = per_axis(value, len(names), names, what, least)
    if None in lengths:
        raise ArgumentError(f"{what}: {value!r} needs a length for each of {names}.")
    return tuple(n or 0 for n in lengths)


def _output_axes(axes: str, model_input: str, model_output: str | None) -> str | None:
    """The image's axes, and one for channels if the model makes several out of none."""
    if model_output is None:
        return None
    adds_channels = "C" in model_output and "C" not in model_input + axes
    return "C" * adds_channels + axes


def _common_axes(images: list[InputImage], model: str) -> str:
    # A plate may have one field with a single plane, where the others have a stack.
    lengths = map(max, zip(*(image.array.shape for image in images), strict=False))
    first = images[0]
    names = [(name or "").upper() for name in first.names or ()]
    if "Y" not in names or "X" not in names:
        return model
    letters = {name: name for name in names if name in set(model) & set("CZYX")}
    # The model takes all other axes one index at a time. CAREamics has two letters for such axes,
    # and a third axis can pose as the only channel.
    spare = [name for _, name in sorted(zip(lengths, names, strict=False)) if name not in letters]
    if len(spare) > 2 and "C" not in model and first.array.shape[names.index(spare[0])] == 1:
        letters[spare.pop(0)] = "C"
    if len(spare) > 2 or len(set(names)) < len(names) or ("Z" in model and "Z" not in names):
        raise ArgumentError(
            f"Cannot match the axes {first.names} of {first.location}, of shape "
            f"{first.array.shape}, to the model's {model!r}. Give them as axes=, in CAREamics' "
            "letters; it allows two beside C, Z, Y and X."
        )
    letters |= dict(zip(sorted(spare, key=names.index), "ST", strict=False))
    return "".join(letters[name] for name in names)
