"""Nikon's ND2 files. The package nd2 parses what they say; each position becomes an image.

The frames are read here. nd2 maps the file, so its frames crash once that is closed and count
towards a job's memory, and it gives zeros for a frame that is lost.
"""

import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import nd2
import numpy as np
from numpy.typing import NDArray

from shardwise.errors import CorruptDataError, MetadataError
from shardwise.format.geometry import Box, Shape, box_shape
from shardwise.ome.calibration import RGBA, Calibration, Channel
from shardwise.ome.units import Quantity
from shardwise.sources.acquisition import (
    hex_color,
    micrometers,
    time_step,
    warn_of_holes,
    warn_of_stop,
)
from shardwise.sources.guards import blaming, refuse_entities
from shardwise.sources.image import UNNAMED, ImageFile, SourceImage
from shardwise.sources.patchwork import Patchwork
from shardwise.sources.raw_array import RawArray, check_size

_LOOPS = {"TimeLoop": "t", "NETimeLoop": "t", "ZStackLoop": "z", "XYPosLoop": "position"}
_RECORD = struct.Struct("<IIQ")  # A mark, and the lengths of the name and the data that follow.
_RECORD_MARK = 0x0ABECEDA
_TIME_BYTES = 8  # A frame's data starts with its time, in milliseconds.
_FRAME_NAME = b"ImageDataSeq|"


@dataclass(frozen=True, slots=True)
class _Frame:
    """Its axes are y, x and the components of a pixel, which are all channels and colours."""

    path: str
    offset: int  # Of its record.
    shape: Shape
    dtype: np.dtype[Any]
    row_cells: int  # With the padding at the end of a row.
    is_compressed: bool

    @property
    def chunks(self) -> Shape:
        rows = self.shape[0] if self.is_compressed else self._rows(0).chunks[0]
        return (rows, *self.shape[1:])

    def __getitem__(self, box: Box) -> NDArray[Any]:
        (y, x, wanted), components = box, self.shape[2]
        within = (y, slice(x.start * components, x.stop * components))
        with blaming(f"{self.path} (the frame at byte {self.offset})"):
            start, size = _find_data(self.path, self.offset)
            start, size = start + _TIME_BYTES, size - _TIME_BYTES
            rows = self._rows(start)
            if self.is_compressed:
                nbytes = math.prod(rows.shape) * self.dtype.itemsize
                data = zlib.decompressobj().decompress(_read(self.path, start, size), nbytes + 1)
                values = np.frombuffer(data, self.dtype).reshape(rows.shape)[within]
            else:
                values = rows[within]
        return values.reshape(*box_shape(box[:2]), components)[..., wanted]

    def seconds(self) -> float:
        start, _ = _find_data(self.path, self.offset)
        return float(struct.unpack("<d", _read(self.path, start, _TIME_BYTES))[0] / 1000)

    def _rows(self, start: int) -> RawArray:
        return RawArray(self.path, start, (self.shape[0], self.row_cells), self.dtype)


def read_nd2(path: str) -> ImageFile:
    with blaming(path), nd2.ND2File(path) as file:
        if file.is_legacy or (frames := _frames(file, path)) is None:
            raise MetadataError(
                f"{path} holds JPEG 2000, as old and lossy ND2 files do, which is not read. Save "
                "it again from NIS-Elements, without compression or with the lossless one."
            )
        loops = [_LOOPS.get(loop.type, UNNAMED) for loop in file.experiment]
        counts = [loop.count for loop in file.experiment]
        if not frames or max(frames) >= math.prod(counts):
            raise CorruptDataError(
                f"{path} has {len(frames)} frames, which do not fit its loops of {counts} steps."
            )
        warn_of_stop(path, len(frames), math.prod(counts))
        numbers = np.array(sorted(frames))
        places = np.stack(np.unravel_index(numbers, (*counts, 1, 1, 1)), axis=1)
        axes, positions = [*loops, "y", "x", "c"], np.zeros(len(numbers), int)
        if "position" in loops:
            positions = places[:, (axis := loops.index("position"))].copy()
            places[:, axis], axes[axis] = 0, UNNAMED
        images = []
        for position in np.unique(positions):
            own = positions == position
            cells = Patchwork([frames[number] for number in numbers[own]], places[own])
            warn_of_holes(path, len(cells.pieces), math.prod(cells.shape[:-3]))
            images.append(_image(file, path, cells, axes, int(position)))
        return ImageFile(images, {"nd2": dict(file.text_info)})


def _frames(file: Any, path: str) -> dict[int, _Frame] | None:
    """Those that the file holds, by their number. None if they are compressed with loss."""
    records = {name: offset for name, (offset, _) in file._rdr.chunkmap.items()}
    if file.version < (3, 0):  # Later versions have no XML where nd2 looks.
        for name, offset in records.items():
            if name.startswith(b"Image") and not name.startswith(_FRAME_NAME):
                xml = _read(path, *_find_data(path, offset))
                refuse_entities(xml.replace(b"\0", b"").decode("latin-1"), path)
    stated = file.attributes
    if stated.compressionType == "lossy":
        return None
    shape = (stated.heightPx, stated.widthPx, stated.componentCount)
    row_cells = stated.widthBytes // file.dtype.itemsize
    is_compressed = stated.compressionType == "lossless"
    frames = {
        int(name[len(_FRAME_NAME) : -1]): _Frame(
            path, offset, shape, file.dtype, row_cells, is_compressed
        )
        for name, offset in records.items()
        if name.startswith(_FRAME_NAME)
    }
    check_size(path, sum(_find_data(path, max(records.values()))))
    return frames


def _find_data(path: str, offset: int) -> tuple[int, int]:
    """The offset and the size of a record's data."""
    mark, name_size, size = _RECORD.unpack(_read(path, offset, _RECORD.size))
    if mark != _RECORD_MARK:
        raise CorruptDataError(f"{path} is damaged: nothing starts at byte {offset}, as it should.")
    return offset + _RECORD.size + name_size, size


def _read(path: str, offset: int, size: int) -> bytes:
    check_size(path, offset + size)
    return RawArray(path, offset, (size,), np.dtype("u1"))[(slice(0, size),)].tobytes()


def _image(file: Any, path: str, cells: Patchwork, axes: list[str], position: int) -> SourceImage:
    volume = file.metadata.channels[0].volume
    sizes = {
        axis: volume.axesCalibration[n]
        for n, axis in enumerate("xyz")
        if volume.axesCalibrated[n] and volume.axesInterpretation[n] == "distance"
    }
    steps = micrometers(**sizes) | _time_step(path, cells, axes)
    place, name = _stage(file, position)
    return SourceImage(path, [cells], axes, Calibration(steps, place, _channels(file)), name)


def _stage(file: Any, position: int) -> tuple[dict[str, Quantity], str]:
    """Where a position lies, and its name."""
    first = next(n for n, at in enumerate(file.loop_indices) if at.get("P", 0) == position)
    try:
        stage = file.frame_metadata(first).channels[0].position
    except IndexError:  # Some files keep no record of their frames.
        return {}, ""
    return micrometers(**stage.stagePositionUm._asdict()), stage.name or ""


def _time_step(path: str, cells: Patchwork, axes: list[str]) -> dict[str, Quantity]:
    """As measured. The period that was asked for is often 0, or shorter than a step took."""
    if "t" not in axes:
        return {}
    firsts = np.unique(cells.starts[:, axes.index("t")], return_index=True)[1]
    frames: list[Any] = [cells.pieces[number] for number in firsts]
    return time_step([frame.seconds() for frame in frames], path)


def _channels(file: Any) -> list[Channel]:
    found: list[Channel] = []
    for entry in file.metadata.channels:
        if entry.volume.componentCount == 3:
            found += RGBA[2::-1]  # A colour camera's pixels are stored with blue first.
        else:
            found.append(Channel(entry.channel.name, hex_color(entry.channel.color[:3])))
    return found
