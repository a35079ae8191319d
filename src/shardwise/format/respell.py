"""An array's document as zarr-python takes it, where other writers spell things their own way."""

from typing import Any

from shardwise.format.documents import Document
from shardwise.format.dtypes import dump_type, for_zarr_python, respelled_v2_fill, respelled_v2_type
from shardwise.format.metadata import ArrayMetadata


def respelled_document(metadata: ArrayMetadata) -> Document:
    document = metadata.document
    if metadata.zarr_format == 2:
        filters, dtype = list(metadata.codecs), respelled_v2_type(document["dtype"])
        compressor = filters.pop() if document.get("compressor") else None
        fields = {"dtype": dtype, "filters": filters or None, "compressor": compressor}
        return document | respelled_v2_fill(document) | fields
    data_type, fill = for_zarr_python(document["data_type"], document["fill_value"])
    if fill is None:  # GDAL's, for an array without nodata.
        fill = dump_type(metadata.dtype, metadata.fill[()])[1]
    codecs = respelled_codecs(document["codecs"])
    return document | {"data_type": data_type, "fill_value": fill, "codecs": codecs}


def respelled_codecs(part: Any) -> Any:
    """zarr-python has the registered `bitround` codec only under numcodecs' name."""
    if isinstance(part, list):
        return list(map(respelled_codecs, part))
    if not isinstance(part, dict):
        return part
    part = {key: respelled_codecs(inner) for key, inner in part.items()}
    return part | {"name": "numcodecs.bitround"} if part.get("name") == "bitround" else part
