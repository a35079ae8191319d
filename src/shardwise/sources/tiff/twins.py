"""A camera's files differ only in their pixels. Seeing that is far quicker than parsing each."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from shardwise.format.cached import cached_property
from shardwise.sources.image import ImageFile, SourceImage
from shardwise.sources.raw_array import RawArray
from shardwise.sources.tiff.pages import Planes

_MAX_OTHER_BYTES = 256 << 10
# Texts that may change from plane to plane. Only a dialect gives the later ones a meaning.
_NOTES = ("DateTime", "DocumentName", "ImageDescription", "PageName")


@dataclass(frozen=True)
class TwinReader:
    """Reads the files that have the size and the tags of one with a single uncompressed plane."""

    image: SourceImage
    pixels: RawArray
    size: int
    compared: list[range]  # All bytes but those of the pixels and the notes.

    @classmethod
    def of(cls, file: Any, image: SourceImage) -> "TwinReader | None":
        """None unless the only `image` of a TIFF file is such a plane."""
        planes, page, size = image.levels[0], file.pages.first, file.filehandle.size
        if not isinstance(planes, Planes) or len(file.pages) > 1 or page.subifds:
            return None
        pixels = planes.pages[0]
        is_plane = len(planes.shape) == 2 and math.prod(planes.shape) == page.size
        if not (is_plane and isinstance(pixels, RawArray)) or size - page.nbytes > _MAX_OTHER_BYTES:
            return None
        names = _NOTES[:1] if file.flags - {"uniform"} else _NOTES
        notes = [(tag.valueoffset, tag.valuebytecount) for tag in page.tags if tag.name in names]
        compared, at = [], 0
        for start, length in sorted([(pixels.offset, page.nbytes), *notes, (size, 0)]):
            compared.append(range(at, start))
            at = max(at, start + length)
        return cls(image, replace(pixels, shape=planes.shape), size, list(filter(None, compared)))

    def __call__(self, path: str) -> ImageFile | None:
        """None for any other file, which is then parsed, or refused, like the first."""
        try:
            if self._tags_of(path) != self._tags:
                return None
        except OSError:
            return None
        pixels = replace(self.pixels, path=path)
        return ImageFile([replace(self.image, where=path, levels=[pixels])])

    @cached_property
    def _tags(self) -> tuple[int, list[bytes]]:
        return self.size, self._tags_of(self.pixels.path)[1]

    def _tags_of(self, path: str) -> tuple[int, list[bytes]]:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            return os.fstat(fd).st_size, [os.pread(fd, len(n), n.start) for n in self.compared]
