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

    `tile` and `overlap` have a length for each of the model's spatial axes. `axes` are in
    CAREamics' letters, and by default follow from the dimension names or the model's own.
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
