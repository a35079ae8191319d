"""A codec pipeline that sends zarr-python's reads and writes through the engine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from zarr.core.array import create_codec_pipeline
from zarr.core.codec_pipeline import BatchedCodecPipeline

if TYPE_CHECKING:
    from shardwise.integrations.zarr.bridge import Bridge


class CodecPipeline(BatchedCodecPipeline):
    """Our engine under zarr-python's own arrays. You name it in a setting, and never call it.

    It serves arrays of numbers in a folder, a bucket or a ZIP file. All else goes to zarr-python's
    own pipeline.

    Examples:
        >>> import zarr
        >>> _ = sw.create_array("ramp.zarr", data=np.arange(4))
        >>> with zarr.config.set({"codec_pipeline.path": "shardwise.CodecPipeline"}):
        ...     zarr.open_array("ramp.zarr")[2:]
        array([2, 3])
    """

    __module__ = "shardwise"  # zarr-python registers a pipeline under its module's name.

    _bridge: "Bridge | None" = None

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        # This module is imported even for users who do not select it, so it stays light.
        from shardwise.integrations.zarr.bridge import bridge_to

        codecs: Any = create_codec_pipeline(array_metadata)
        pipeline: Self = codecs if type(codecs) is cls else cls.from_codecs(codecs)
        object.__setattr__(pipeline, "_bridge", bridge_to(array_metadata))
        return pipeline

    async def read(
        self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = ()
    ) -> Any:
        entries, cells = list(batch_info), out.as_ndarray_like()
        if not (self._bridge and entries and await self._bridge.read(entries, cells, drop_axes)):
            return await super().read(entries, out, drop_axes)
        # zarr-python looks at these only where missing chunks are errors, which we hand back.
        return ({"status": "present"},) * len(entries)

    async def write(
        self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = ()
    ) -> None:
        entries, cells = list(batch_info), value.as_ndarray_like()
        if entries and not (self._bridge and await self._bridge.write(entries, cells, drop_axes)):
            await super().write(entries, value, drop_axes)
