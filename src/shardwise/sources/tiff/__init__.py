"""TIFF in all its dialects. Each series in a file, and each stage position of one, is an image."""

import math
import os
import warnings
from typing import Any

import tifffile

from shardwise.errors import CorruptDataError
from shardwise.sources.acquisition import warn_of_growth
from shardwise.sources.image import ImageFile, SourceImage
from shardwise.sources.raw_array import check_size
from shardwise.sources.stack import stacked
from shardwise.sources.tiff import ome_xml
from shardwise.sources.tiff.damage import strictly
from shardwise.sources.tiff.metadata import calibration_of, description_of, nodata_of
from shardwise.sources.tiff.series import Field, fields_of, series_of, warn_of_other_pages
from shardwise.sources.tiff.twins import TwinReader

_LOSSY = ("JPEG", "JP2", "WEBP")  # Parts of the names of compressions.
_PREVIEWS = ("Thumbnail", "Label", "Macro", "Map")  # What tifffile calls those of a slide.
_CAVEATS = {
    "bif": "its tiles overlap, and are not stitched",
    "mdgel": "its values are kept as they are stored, without the gel scanner's scale and square",
}


def read_tiff(path: str) -> ImageFile:
    """Any file of an OME-TIFF or Micro-Manager set stands for the whole set."""
    with strictly(path):
        file, holder = ome_xml.open_set(path)
        with file:
            # A file that ends within a page's list of tags can pass for one with no more pages.
            check_size(
                file.filehandle.path, (file.pages.next_page_offset or 0) + file.tiff.offsetsize
            )
            if not (found := series_of(file, path)):
                raise CorruptDataError(f"{path} holds no image. It may be cut short.")
            fields = [(series, field) for series in found for field in fields_of(series, path)]
            images = [_image(file, series, field, path) for series, field in fields]
            warn_of_other_pages(file, found)
            _warn_of_encoding(found[0], path)
            description = description_of(file)
            if file.is_shaped and _were_appended(images):
                images = [stacked(images)]
            members = {page.path for _, field in fields for page in field.levels[0].pages}
            members.add(os.path.realpath(holder))
            twins = TwinReader.of(file, images[0]) if len(images) == len(members) == 1 else None
    return ImageFile(images, {"tiff": description} if description else {}, sorted(members), twins)


def _image(file: Any, series: Any, field: Field, path: str) -> SourceImage:
    calibration, name = calibration_of(file, series, field, path)
    is_preview = series.keyframe.is_reduced or (series.kind != "ome" and name in _PREVIEWS)
    missing = nodata_of(series.keyframe)
    is_interleaved = min(series.keyframe.shaped[2:]) > 1
    return SourceImage(
        path, field.levels, field.axes, calibration, name, missing, {}, is_preview, is_interleaved
    )


def _were_appended(images: list[SourceImage]) -> bool:
    """tifffile's own writer starts a series for each plane that is appended."""
    kinds = {(i.levels[0].shape, i.levels[0].dtype, *i.axes) for i in images}
    is_plain = not any(image.name or len(image.levels) > 1 for image in images)
    return len(images) > 1 and len(kinds) == 1 and is_plain


def _warn_of_encoding(series: Any, path: str) -> None:
    if caveat := _CAVEATS.get(series.kind):
        warnings.warn(f"{path}: {caveat}.", stacklevel=2)
    if series.kind == "imagej" and "cf" in series.parent.imagej_metadata:
        warnings.warn(
            f"{path}: its values are kept as they are stored, without the calibration that ImageJ "
            "applies to them. That is in the attribute 'tiff', as cf, c0, c1 and so on.",
            stacklevel=2,
        )
    compression = series.keyframe.compression
    if isinstance(compression, tifffile.COMPRESSION) and any(p in compression.name for p in _LOSSY):
        stored = sum(sum(page.databytecounts) for page in series if page is not None)
        warn_of_growth(path, stored, math.prod(series.shape) * series.dtype.itemsize)
