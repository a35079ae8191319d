"""Which page of a TIFF file is which plane of which image."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from shardwise.errors import CorruptDataError, MetadataError
from shardwise.sources.acquisition import warn_of_holes, warn_of_stop
from shardwise.sources.image import SAMPLES, UNNAMED
from shardwise.sources.tiff.pages import Page, Planes, pages_of
from shardwise.sources.tiff.scanimage import scanimage_series

_AXES = {letter: letter.lower() for letter in "TCZYX"} | {"S": SAMPLES, "Q": UNNAMED, "I": UNNAMED}
# The letters of the axes that count stage positions or tiles, by the kind of series.
_POSITIONS = {"mmstack": "R", "ndtiff": "R", "fluoview": "R", "lsm": "MP"}
# These list the planes that were planned. In any other kind, one that is absent is lost.
_PLANNED = ("ome", "mmstack", "ndtiff", "scanimage")


@dataclass(frozen=True)
class Field:
    """The part of a series at one stage position."""

    levels: list[Planes]
    axes: list[str]
    position: dict[str, int]  # By tifffile's letter for each axis of positions.
    first_page: int  # Its number in the series.


def series_of(file: Any, path: str) -> list[Any]:
    """tifffile's series, where those are right."""
    first = file.pages.first
    if first.is_scanimage and not (file.is_ome or file.is_imagej or file.is_shaped):
        return [scanimage_series(file)]
    if file.flags == {"uniform"}:  # tifffile compares only three of the pages with the first.
        file.is_uniform = all(page.hash == first.hash for page in file.pages)
    found: list[Any] = file.series
    if found and found[0].kind == "imagej":
        return [_imagej_series(file, found[0])]
    if found and found[0].kind == "mmstack":
        summary = file.micromanager_metadata["Summary"]
        counts = (int(summary.get(key, 1)) for key in ("Positions", "Frames", "Slices", "Channels"))
        warn_of_stop(path, len(found[0]), math.prod(counts))
    return found


def _imagej_series(file: Any, series: Any) -> Any:
    """Past 4 GB only the first plane has a page, and a plain stack may state only its length.

    As in ImageJ, a stack is plain too if its axes have no room for all its planes.
    """
    page, count = series.keyframe, file.imagej_metadata.get("images", 1)
    if len(file.pages) == count > (placed := series.size // page.size):
        warnings.warn(
            f"{file.filehandle.path}: its channels, slices and frames account for {placed} of its "
            f"{count} planes, so all become one plain stack.",
            stacklevel=2,
        )
        pages, shape = list(file.pages), (count, *page.shape)
        return tifffile.TiffPageSeries(pages, shape, page.dtype, f"I{page.axes}", kind="imagej")
    if len(file.pages) > 1 or series.size > page.size or count <= page.samplesperpixel:
        return series
    shape, axes = (count, *page.shape), f"I{page.axes}"
    return tifffile.TiffPageSeries([page], shape, page.dtype, axes, kind="imagej", truncated=True)


def fields_of(series: Any, path: str) -> list[Field]:
    levels = [_PagedLevel.of(level, path) for level in series.levels]
    letters = levels[0].letters
    outer = [n for n, a in enumerate(letters[:-2]) if a in _POSITIONS.get(series.kind, "")]
    axes = _axis_names([letter for n, letter in enumerate(letters) if n not in outer])
    fields, acquired = [], 0
    for index in np.ndindex(*(levels[0].table.shape[n] for n in outer)):
        position = dict(zip(outer, index, strict=True))
        pick = tuple(position.get(n, slice(None)) for n in range(len(letters) - 2))
        if (held := levels[0].held(pick)).any():
            # What an acquisition never reached is left out.
            reached = tuple(slice(0, end + 1) for end in np.argwhere(held).max(axis=0).tolist())
            warn_of_holes(path, int(held.sum()), held[reached].size)
            planes = [level.planes(pick, reached) for level in levels]
            if lost := [p for p in planes if (p.table[..., 0] < 0).sum() > (~held[reached]).sum()]:
                raise CorruptDataError(f"{path}: its level of {lost[0].shape} lacks some planes.")
            first_page = int(levels[0].table[pick][held][0, 0])
            fields.append(Field(planes, axes, {letters[n]: position[n] for n in outer}, first_page))
            acquired += held[reached].size
    warn_of_stop(path, acquired, levels[0].table[..., 0].size)
    return fields


def _axis_names(letters: list[str]) -> list[str]:
    names = [_AXES.get(a) or tifffile.TIFF.AXES_NAMES.get(a, a) for a in letters]
    if names.count("lambda") == 1 and not {"c", SAMPLES} & set(names):
        names[names.index("lambda")] = "c"
    return names


@dataclass(frozen=True)
class _PagedLevel:
    """One level of a series. The last two axes are the rows and columns of its pages."""

    pages: list[Page | None]
    table: NDArray[np.int64]  # As in `Planes`.
    letters: str
    key: Any  # The page whose tags hold for all.

    @classmethod
    def of(cls, series: Any, path: str) -> "_PagedLevel":
        pages, key = pages_of(series), series.keyframe
        if (absent := sum(page is None for page in pages)) and series.kind not in _PLANNED:
            raise CorruptDataError(f"{path}: {absent} of its {len(pages)} planes are missing.")
        separate, depth, length, width, samples = key.shaped
        named = zip(series.axes.upper(), series.shape, strict=True)
        axes = [(letter, n) for letter, n in named if n != 1]
        # The file's own letters count: a page of an array with the axes YXC has those of X and C.
        inner = ""
        for n in (samples, width, length):
            if n != 1 and (not axes or axes[-1][1] != n):
                raise MetadataError(f"{path}: the shape {series.shape} is no stack of its pages.")
            inner += axes.pop()[0] if n != 1 else "Q"
        axes += [(inner[0], samples)] if samples > 1 else []
        letters = "".join(letter for letter, _ in axes) + inner[:0:-1]
        if not {"Y", "X"} & set(letters) and letters.endswith("QQ"):
            letters = f"{letters[:-2]}YX"
        table = np.moveaxis(np.indices((len(pages), separate, depth, samples), np.int64), 0, -1)
        if table.size < (size := 4 * math.prod(n for _, n in axes)):
            raise CorruptDataError(f"{path}: {len(pages)} pages do not fill {series.shape}.")
        return cls(pages, table.ravel()[:size].reshape(*(n for _, n in axes), 4), letters, key)

    def held(self, pick: tuple[Any, ...]) -> NDArray[np.bool_]:
        """Which of these planes the file has."""
        numbers = self.table[pick][..., 0]
        found = [self.pages[number] is not None for number in numbers.ravel().tolist()]
        return np.array(found, bool).reshape(numbers.shape)

    def planes(self, pick: tuple[Any, ...], reached: tuple[slice, ...]) -> Planes:
        """With only the pages that they need."""
        table, held = self.table[pick][reached].copy(), np.asarray(self.held(pick)[reached])
        numbers = np.unique(table[..., 0][held])
        table[..., 0] = np.where(held, np.searchsorted(numbers, table[..., 0]), -1)
        pages = [page for number in numbers.tolist() if (page := self.pages[number]) is not None]
        return Planes(pages, table, self.key.shaped[2:4], self.key.dtype)


def warn_of_other_pages(file: Any, found: list[Any]) -> None:
    """Of pages that the metadata does not tell of, which tifffile leaves out without a word."""
    used = Counter({file: 0})
    for level in (level for series in found for level in series.levels):
        if level.keyframe.is_subifd:
            continue
        if level.kind in _PLANNED:
            used.update(page.parent for page in level if page is not None)
        else:
            used[file] += 1 if level.is_truncated else level.size // max(1, level.keyframe.size)
    # Of an OME-TIFF set tifffile has counted every file's pages, and otherwise only this one's.
    for member in used if found[0].kind == "ome" else [file]:
        if (total := len(member.pages)) > used[member]:
            warnings.warn(
                f"{member.filehandle.path}: {total - used[member]} of its {total} pages belong to "
                "no image that it describes. They are not converted.",
                stacklevel=2,
            )
