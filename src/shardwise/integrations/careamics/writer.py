"""Stitch CAREamics' tiles into sharded arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.callbacks import PredictionWriterCallback
from careamics.utils.reshape_array import RestoredAxesTransform

from shardwise.array import Array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.documents import group_document
from shardwise.integrations.careamics.images import Image, find_images
from shardwise.jobs.old import Job, Journal
from shardwise.jobs.target import check_apart
from shardwise.layout.choose import Chunks, Shards
from shardwise.nodes.documents import publish_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access
from shardwise.text import Size, parse_size
from shardwise.tiles.map_tiles import output_array
from shardwise.tiles.writer import TileWriter


class PredictionWriter(PredictionWriterCallback):  # type: ignore[misc]
    """A Lightning callback, and its own `WriteStrategy`, for one tiled prediction of `source`.

    `target` gets a float32 array at the path of each image in `source`, and the groups above them.
    It opens once all is written.
    """

    def __init__(
        self,
        source: Any,
        target: Any,
        *,
        chunks: Chunks = "auto",
        shards: Shards = "auto",
        memory: Size = "1GB",
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        fsync: bool = True,
        locking: bool = True,
    ) -> None:
        super().__init__(write_strategy=self)
        self.dirpath = None
        self._source = find_images(source)
        self._images = {image.location: image for image in self._source.images}
        self._store = open_store(target, Access(True, fsync, locking), storage_options)
        check_apart(self._store, self._source.places)
        self._layout = chunks, shards
        self._job = Job(parse_size(memory, "memory"), overwrite=overwrite)
        self._claimed = False
        self._outputs: dict[Image, StoredArray] = {}
        self._writers: dict[Image, TileWriter] = {}
        self._lacking: dict[Image, int] = {}  # In tiles.
        self._trainer: Any = None

    @property
    def images(self) -> list[Image]:
        return self._source.images

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict" and trainer.world_size > 1:
            self._trainer, self._claimed = trainer, not trainer.is_global_zero
            self._claim()
            trainer.strategy.barrier()

    def set_source_base(self, source_base: Path | None) -> None:
        """Not needed: each image has its path within the source."""

    def write_batch(self, dirpath: Path | None, predictions: list[ImageRegionData]) -> None:
        """Take decollated tiles of any images. `dirpath` is not used."""
        images = [self._image_of(region) for region in predictions]
        for image in self._writers.keys() - images:  # So that `memory` holds for a whole plate.
            self._writers.pop(image).close()
        for image, region in zip(images, predictions, strict=True):
            self._write(image, region)
        if not self._trainer and not self._unfinished():
            self._publish()

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        """Among several processes none sees all tiles, so they finish together."""
        while self._writers:
            self._writers.popitem()[1].close()
        if self._trainer:
            self._publish()
        elif image := self._unfinished():
            raise ArgumentError(
                f"The prediction ended before all tiles of {image.location} had come, so "
                f"{self._store} is unfinished."
            )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        while self._writers:
            self._writers.popitem()[1].__exit__(type(exception))

    def _image_of(self, region: ImageRegionData) -> Image:
        if "total_tiles" not in region.region_spec:
            raise ArgumentError("PredictionWriter needs a prediction in tiles: give a tile size.")
        # CAREamics' own Zarr stacks give a file URI.
        if (image := self._images.get(region.source.removeprefix("file://"))) is None:
            raise ArgumentError(f"{region.source} is no image of {self._source.places[0]}.")
        return image

    def _write(self, image: Image, region: ImageRegionData) -> None:
        spec = region.region_spec
        kept = (
            slice(a, a + n) for a, n in zip(spec["crop_coords"], spec["crop_size"], strict=True)
        )
        crop = region.data[:, *kept]
        axes = RestoredAxesTransform(
            region.axes, region.original_data_shape, region.target_axes, crop.shape, True
        )
        if image not in self._outputs:
            self._outputs[image] = self._output(image, region, axes)
            self._lacking[image] = spec["total_tiles"]
            self._claim()
        if not self._lacking[image]:
            raise ArgumentError(f"{image.location} was predicted twice. Make a new writer.")
        if image not in self._writers:
            self._writers[image] = TileWriter(Array(self._outputs[image]), memory=self._job.memory)
        box = axes.stitch_slices(spec["sample_idx"], spec["stitch_coords"], spec["crop_size"])
        self._writers[image][box] = axes.restore(crop)
        self._lacking[image] -= 1
        if not self._lacking[image]:
            self._writers.pop(image).close()

    def _output(
        self, image: Image, region: ImageRegionData, axes: RestoredAxesTransform
    ) -> StoredArray:
        shape = axes.restored_array_shape
        names = dict(zip(region.axes, image.names or region.axes.lower(), strict=True))
        if shape != image.array.shape or region.target_axes != region.axes:
            self._fit_groups(image, region)
        chunks, shards = (region.additional_metadata.get(key) for key in ("chunks", "shards"))
        return output_array(
            self._store.child(image.path) if image.path else self._store,
            shape,
            np.dtype(np.float32),
            [names.get(axis, axis.lower()) for axis in region.target_axes],
            (chunks and axes.adjust_shape(chunks), shards and axes.adjust_shape(shards)),
            *self._layout,
            "auto",
        )

    def _fit_groups(self, image: Image, region: ImageRegionData) -> None:
        """The result has other channels than the image, so their colours and names do not apply."""
        for path, attributes in self._source.groups.items():
            keys = attributes.get("ome", {})
            if "multiscales" in keys and image.path.startswith(f"{path}/".lstrip("/")):
                keys.pop("omero", None)
                if region.target_axes != region.axes:
                    raise ArgumentError(
                        f"The OME metadata of {image.location} cannot describe a result with axes "
                        f"{region.target_axes}. Predict the array itself rather than its group."
                    )

    def _claim(self) -> None:
        """As late as can be, so that a model that cannot run does not cost the old target."""
        if not self._claimed:
            self._job.begin(self._store, {})
            self._claimed = True

    def _unfinished(self) -> Image | None:
        return next((i for i in self._source.images if self._lacking.get(i, 1)), None)

    def _publish(self) -> None:
        barrier = self._trainer.strategy.barrier if self._trainer else lambda: None
        barrier()
        for output in self._outputs.values():
            publish_node(output.store, output.metadata.document)
        barrier()
        if not self._trainer or self._trainer.is_global_zero:
            for path, attributes in sorted(self._source.groups.items(), reverse=True):
                store = self._store.child(path) if path else self._store
                publish_node(store, group_document(attributes))
            Journal(self._store, {}).delete()
        barrier()
