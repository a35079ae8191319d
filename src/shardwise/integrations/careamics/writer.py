"""Stitch CAREamics' tiles into sharded arrays."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from careamics.dataset.image_region_data import ImageRegionData
from careamics.lightning.callbacks import PredictionWriterCallback
from careamics.utils.reshape_array import RestoredAxesTransform

from shardwise.array import Array, stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.jobs.journal import Rivals
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target, check_apart
from shardwise.layout.choose import Chunks, Shards
from shardwise.nodes.changes import put_document
from shardwise.nodes.documents import read_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access
from shardwise.text import Size, parse_size
from shardwise.tiles.images import InputImage, find_images
from shardwise.tiles.result_groups import ResultHierarchy
from shardwise.tiles.targets import Storing
from shardwise.tiles.writer import TileWriter


class PredictionWriter(PredictionWriterCallback):  # type: ignore[misc]
    """A Lightning callback, and its own `WriteStrategy`, for one tiled prediction of `source`.

    Use it with a `Trainer` of your own; `predict` does the same in one call.

    Args:
        source: The array, OME-Zarr image, plate or other group that is predicted, or its path.
        target: A path or URL, which gets a float32 array at the path of each image in `source`,
            and the groups above them. It opens once all is written.
        chunks: The unit of compression and of reading; by default a sharded source's.
        shards: The pixels in one file, or None for a file for each chunk.
        memory: The budget for what waits to be written, in each process.
        overwrite: Replace an array, a group or an unfinished run.
        storage_options: Options for the target's URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        Here `careamist` has been trained on 2-D images, with `data_type="custom"`.

        >>> from careamics.lightning import CareamicsDataModule, ImageStackLoading
        >>> from lightning.pytorch import Trainer
        >>> from shardwise.careamics import PredictionWriter, load_stacks
        >>> planes = sw.create_array("planes.zarr", data=np.ones((2, 48, 48)))
        >>> config = careamist.config.data_config.convert_mode(
        ...     "predicting", new_patch_size=(32, 32), overlap_size=(16, 16), new_axes="SYX"
        ... )
        >>> loading = ImageStackLoading(load_stacks)
        >>> data = CareamicsDataModule(config, pred_data="planes.zarr", loading=loading)
        >>> writer = PredictionWriter(planes, "denoised.zarr")
        >>> trainer = Trainer(callbacks=[writer], logger=False, enable_progress_bar=False)
        >>> trainer.predict(careamist.model, datamodule=data, return_predictions=False)
        >>> sw.open("denoised.zarr").shape
        (2, 48, 48)
    """

    # It takes no lock, which one that its user abandons would keep.
    _rivals: Rivals = "share"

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
        self._source = find_images(source, any_group=True)
        self._images = {image.location: image for image in self._source.images}
        self._store = open_store(target, Access(True, fsync, locking), storage_options)
        check_apart(self._store, self._source.dataset.places)
        self._storing = Storing(chunks, shards, "auto")
        self._job = Job(parse_size(memory, "memory"), overwrite=overwrite)
        self._target: Target | None = None
        self._claim: ExitStack | None = None
        self._results = ResultHierarchy(self._source)
        self._writers: dict[InputImage, TileWriter] = {}
        self._lacking: dict[InputImage, int] = {}  # In tiles.
        self._trainer: Any = None

    @property
    def images(self) -> list[InputImage]:
        return self._source.images

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict" and trainer.world_size > 1:
            self._trainer = trainer
            self._place()  # Every process sees the target as it was before the first one claims it.
            trainer.strategy.barrier()
            self._take_place()
            trainer.strategy.barrier()

    def set_source_base(self, source_base: Path | None) -> None:
        """Not needed: each image has its path within the source."""

    def write_batch(self, dirpath: Path | None, predictions: list[ImageRegionData]) -> None:
        """Take decollated tiles of any images. `dirpath` is not used."""
        images = [self._image_of(region) for region in predictions]
        for image in self._writers.keys() - images:  # So that `memory` holds for a whole plate.
            self._close(image)
        for image, region in zip(images, predictions, strict=True):
            self._write(image, region)
        if not self._trainer and not self._unfinished():
            self._publish()

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        """Among several processes none sees all tiles, so they finish together."""
        while self._writers:
            self._close(next(iter(self._writers)))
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
        if self._claim:
            self._claim.__exit__(type(exception), exception, exception.__traceback__)

    def _close(self, image: InputImage) -> None:
        Source.unlisted(stored_of(image.array)).check()
        self._writers.pop(image).close()

    def _image_of(self, region: ImageRegionData) -> InputImage:
        if "total_tiles" not in region.region_spec:
            raise ArgumentError("PredictionWriter needs a prediction in tiles: give a tile size.")
        # CAREamics' own Zarr stacks give a file URI.
        if (image := self._images.get(region.source.removeprefix("file://"))) is None:
            raise ArgumentError(f"{region.source} is no image of {self._source.dataset.places[0]}.")
        return image

    def _write(self, image: InputImage, region: ImageRegionData) -> None:
        spec = region.region_spec
        kept = (
            slice(a, a + n) for a, n in zip(spec["crop_coords"], spec["crop_size"], strict=True)
        )
        crop = region.data[:, *kept]
        axes = RestoredAxesTransform(
            region.axes, region.original_data_shape, region.target_axes, crop.shape, True
        )
        if image not in self._results.arrays:
            self._results.add(image, self._output(image, region, axes))
            self._lacking[image] = spec["total_tiles"]
            self._take_place()
        if not self._lacking[image]:
            raise ArgumentError(f"{image.location} was predicted twice. Make a new writer.")
        if image not in self._writers:
            self._writers[image] = TileWriter(
                Array(self._results.arrays[image]), memory=self._job.memory
            )
        box = axes.stitch_slices(spec["sample_idx"], spec["stitch_coords"], spec["crop_size"])
        self._writers[image][box] = axes.restore(crop)
        self._lacking[image] -= 1
        if not self._lacking[image]:
            self._close(image)

    def _output(
        self, image: InputImage, region: ImageRegionData, axes: RestoredAxesTransform
    ) -> StoredArray:
        names = dict(zip(region.axes, image.names or region.axes.lower(), strict=True))
        chunks, shards = (region.additional_metadata.get(key) for key in ("chunks", "shards"))
        return self._storing.array(
            self._place().work.child(image.path),
            axes.restored_array_shape,
            np.dtype(np.float32),
            [names.get(axis, axis.lower()) for axis in region.target_axes],
            (axes.adjust_shape(chunks), axes.adjust_shape(shards)) if shards else None,
        )

    def _place(self) -> Target:
        self._target = self._target or Target(self._store, self._job, rivals=self._rivals)
        return self._target

    def _take_place(self) -> None:
        """As late as can be, so that a model that cannot run does not cost the old target."""
        if self._claim is None and (not self._trainer or self._trainer.is_global_zero):
            claim = ExitStack()
            claim.enter_context(self._place().claim())
            self._claim = claim

    def _unfinished(self) -> InputImage | None:
        return next((i for i in self._source.images if self._lacking.get(i, 1)), None)

    def _publish(self) -> None:
        barrier = self._trainer.strategy.barrier if self._trainer else lambda: None
        work, arrays = self._place().work, self._results.arrays
        barrier()
        if self._trainer and self._source.dataset.groups:
            # Each process knows only the arrays that it had tiles of.
            for array in arrays.values():
                put_document(array.store, array.metadata.document)
            barrier()
            for image in set(self._source.images) - arrays.keys() if self._claim else ():
                store = work.child(image.path)
                self._results.add(image, StoredArray.of(store, read_node(store)))
        if self._claim:
            with self._claim:
                self._place().publish(self._results.documents())
            self._claim = None
        barrier()
