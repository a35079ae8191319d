"""The pixels of TIFF files. tifffile finds and decodes them; nothing here keeps a file open."""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from shardwise.errors import CorruptDataError
from shardwise.format.cached import cached_property
from shardwise.format.geometry import (
    Box,
    Shape,
    block_box,
    blocks_touched,
    box_shape,
    grid_shape,
    intersect,
    ravel,
    relative_to,
)
from shardwise.kernel import thread_count
from shardwise.sources.raw_array import RawArray, check_size, read_into
from shardwise.sources.tiff.damage import strictly
from shardwise.threads import run_all

# Less than this is decoded sooner than a thread starts on it.
_THREAD_BYTES = 256 << 10
# A smaller strip or tile spends most of its time in Python, where threads wait for each other.
_SEGMENT_BYTES = 16 << 10


@dataclass(frozen=True, eq=False)
class Encoding:
    """What pages share. A page's axes are: separate samples, depth, y, x, interleaved samples."""

    path: str
    offset: int  # Of a page with this encoding.
    shape: Shape
    segment: Shape  # A strip or a tile.
    dtype: np.dtype[Any]
    empty_value: Any  # Of segments that a sparse file leaves out.

    @cached_property
    def grid(self) -> Shape:
        return grid_shape(self.shape, self.segment)

    @classmethod
    def of(cls, page: Any) -> "Encoding":
        *_, length, width, samples = page.shaped
        area = (page.tiledepth, page.tilelength, page.tilewidth)
        segment = (
            1,
            *(area if page.is_tiled else (1, page.rowsperstrip or length, width)),
            samples,
        )
        path = page.parent.filehandle.path
        return cls(path, page.offset, page.shaped, segment, page.dtype, page.nodata)


@functools.lru_cache(256)
def _decoder(encoding: Encoding) -> Any:
    with tifffile.TiffFile(encoding.path) as file:
        file.filehandle.seek(encoding.offset)
        page = tifffile.TiffPage(file, 0)
        return functools.partial(page.decode, jpegheader=page.jpegheader)


@dataclass(frozen=True)
class EncodedPage:
    path: str
    encoding: Encoding
    extents: NDArray[np.int64]  # The offset and the size of each segment.
    jpeg_tables: bytes | None

    @property
    def chunks(self) -> Shape:
        return tuple(map(min, self.encoding.segment, self.encoding.shape))

    def __getitem__(self, box: Box) -> NDArray[Any]:
        out, segment = np.empty(box_shape(box), self.encoding.dtype), self.encoding.segment
        with open(self.path, "rb", buffering=0) as file:
            fill = functools.partial(self._fill, file.fileno(), box, out)
            run_all(fill, blocks_touched(box, segment), _workers(out, segment))
        return out

    def _fill(self, fd: int, box: Box, out: NDArray[Any], coords: Shape) -> None:
        encoding = self.encoding
        segment, number = block_box(coords, encoding.segment), ravel(coords, encoding.grid)
        part, (offset, size) = intersect(segment, box), self.extents[number].tolist()
        if not offset and not size:
            out[relative_to(part, box)] = encoding.empty_value
            return
        read_into(fd, offset, data := np.empty(size, np.uint8), self.path)
        with strictly(f"{self.path} (the strip or tile at byte {offset})"):
            values = _decoder(encoding)(data.tobytes(), number, jpegtables=self.jpeg_tables)[0]
            out[relative_to(part, box)] = values[None][relative_to(part, segment)]


Page = RawArray | EncodedPage


def pages_of(series: Any) -> list[Page | None]:
    """None stands for a plane that the series lists and no file holds."""
    key = series.keyframe
    if (offset := series.dataoffset) is not None and not series.is_multifile:
        # ImageJ describes only the first page of a large file.
        count = math.prod(series.shape) // math.prod(key.shaped)
        check_size(key.parent.filehandle.path, offset + count * key.nbytes)
        return [_raw_page(key, key, offset + n * key.nbytes) for n in range(count)]
    if series.kind == "mmstack" and (cut := [p for p in series if p is not None and not p.offset]):
        raise CorruptDataError(
            f"{cut[0].parent.filehandle.path} lacks planes that its index lists. It is cut short; "
            "copy it again."
        )
    encodings: dict[int, Encoding] = {}
    return [None if page is None else _page(page, encodings) for page in series]


def _page(page: Any, encodings: dict[int, Encoding]) -> Page:
    key, path = page.keyframe, page.parent.filehandle.path
    extents = np.array([page.dataoffsets, page.databytecounts], np.int64).T
    ends = extents.sum(axis=1)
    check_size(path, int(ends.max()))
    is_one_run = (ends[:-1] == extents[1:, 0]).all() and extents[:, 1].sum() >= key.nbytes
    if key.is_final and is_one_run:
        return _raw_page(page, key, int(extents[0, 0]))
    if key.hash not in encodings:
        encodings[key.hash] = Encoding.of(key)
    encoding = encodings[key.hash]
    if len(extents) < math.prod(encoding.grid):
        raise CorruptDataError(f"{path}: page {page.index} lacks some of its strips or tiles.")
    return EncodedPage(path, encoding, extents, page.jpegtables)


def _raw_page(page: Any, key: Any, offset: int) -> RawArray:
    dtype = key.dtype.newbyteorder(page.parent.byteorder)
    return RawArray(page.parent.filehandle.path, offset, key.shaped, dtype)


def _workers(out: NDArray[Any], segment: Shape) -> int:
    """So few that their strips or tiles, as stored and as decoded, take no more than `out`."""
    if (nbytes := math.prod(segment) * out.itemsize) < _SEGMENT_BYTES:
        return 1
    return max(1, min(thread_count(), out.nbytes // max(_THREAD_BYTES, 2 * nbytes)))


@dataclass(frozen=True)
class Planes:
    """Cells whose last axes are the rows and columns of pages, and where each plane lies."""

    pages: list[Page]
    # For each plane: its page, and there its separate sample, depth and interleaved sample.
    # A plane that was never acquired has the page -1, and reads as zeros.
    table: NDArray[np.int64]
    plane_shape: Shape
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        return (*self.table.shape[:-1], *self.plane_shape)

    @cached_property
    def chunks(self) -> Shape:
        _, depth, length, width, _ = map(max, zip(*(p.chunks for p in self.pages), strict=True))
        together = []
        for axis in range(self.table.ndim - 1):
            line = np.moveaxis(self.table, axis, -2)[(0,) * (self.table.ndim - 2)]
            segments = line[:, :3] // (1, 1, depth)
            is_shared = (segments == segments[0]).all(axis=1) & (line[:, 0] >= 0)
            together.append(max(1, int(is_shared.sum())))
        return (*together, length, width)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        if (table := self.table[box[:-2]]).size == 4 and table.flat[0] >= 0:  # This needs no copy.
            page, *inner = table.ravel().tolist()
            *outer, last = (slice(n, n + 1) for n in inner)
            return np.reshape(self.pages[page][*outer, *box[-2:], last], box_shape(box))
        out = np.empty(box_shape(box), self.dtype)
        wanted = defaultdict(list)
        for index in itertools.product(*map(range, table.shape[:-1])):
            page, separate, depth, sample = table[index].tolist()
            if page < 0:
                out[index] = 0
            else:
                wanted[page, separate].append((depth, sample, index))

        def fill(key: tuple[int, int]) -> None:
            (page, separate), planes = key, wanted[key]
            depths, samples, _ = zip(*planes, strict=True)
            deep, wide = (slice(min(ns), max(ns) + 1) for ns in (depths, samples))
            values = self.pages[page][slice(separate, separate + 1), deep, *box[-2:], wide]
            for depth, sample, index in planes:
                out[index] = values[0, depth - deep.start, :, :, sample - wide.start]

        # A plane that is large enough has threads of its own.
        lanes = _workers(out[(0,) * (out.ndim - 2)], self.chunks) if out.size else 1
        is_encoded = isinstance(self.pages[0], EncodedPage)
        run_all(fill, wanted, max(1, _workers(out, self.chunks) // lanes) if is_encoded else 1)
        return out
