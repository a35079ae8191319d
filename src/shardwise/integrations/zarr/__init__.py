"""The entry point for zarr-python, which loads it for all of its users. It must always import."""

from typing import Any

__all__ = ["CodecPipeline"]


def _stand_in(cause: Exception) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise ImportError(
            f"shardwise.CodecPipeline does not work with this version of zarr-python ({cause}). "
            "Upgrade shardwise, or leave the setting codec_pipeline.path at its default."
        ) from cause

    methods = dict.fromkeys(("__init__", "from_codecs", "from_array_metadata_and_store"), refuse)
    return type("CodecPipeline", (), {"__module__": "shardwise", **methods})


try:
    from shardwise.integrations.zarr.pipeline import CodecPipeline
except Exception as error:  # It builds on parts of zarr-python that may change in any way.
    globals()["CodecPipeline"] = _stand_in(error)
