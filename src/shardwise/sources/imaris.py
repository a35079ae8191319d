"""Imaris files: HDF5 with a padded array for each level, time and channel, and text attributes."""

import itertools
import os
import warnings
from datetime import datetime
from typing import Any

import h5py
import numpy as np

from shardwise.errors import CorruptDataError
from shardwise.format.geometry import whole_box
from shardwise.ome.calibration import Calibration, Channel
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources.acquisition import hex_color, time_step
from shardwise.sources.guards import blaming
from shardwise.sources.image import ImageFile, SourceImage
from shardwise.sources.netcdf.read_hdf5 import dataset_cells
from shardwise.sources.netcdf.variables import reading
from shardwise.sources.patchwork import Cropped, Patchwork

_NO_NAME = "(name not specified)"


def read_imaris(path: str) -> ImageFile:
    images, members = [], {path}
    with blaming(path), reading(path), h5py.File(path) as file:
        # A second image is in "DataSet1", with "DataSetInfo1".
        for suffix in itertools.chain([""], map(str, itertools.count(1))):
            if suffix and f"DataSet{suffix}" not in file:
                break
            groups = _numbered(file[f"DataSet{suffix}"], "ResolutionLevel", path)
            levels = [_level(group, path, members) for group in groups]
            info = {name: _texts(g) for name, g in file.get(f"DataSetInfo{suffix}", {}).items()}
            calibration = _calibration(info, levels[0].shape, path)
            kept = {"imaris": info} if info else {}
            images.append(SourceImage(path, levels, "tczyx", calibration, attributes=kept))
        if any(len(file.get(f"{scene}/Content", ())) for scene in ("Scene", "Scene8")):
            warnings.warn(
                f"{path}: its spots, surfaces and other objects are not converted.", stacklevel=2
            )
    return ImageFile(images, members=sorted(members))


def _numbered(group: Any, kind: str, path: str) -> list[Any]:
    """The members "Channel 0", "Channel 1" and so on. They may be links to other files."""
    count = sum(name.startswith(f"{kind} ") for name in group)
    members = []
    for name in (f"{kind} {number}" for number in range(max(1, count))):
        if (member := group.get(name)) is None:
            other = getattr(group.get(name, getlink=True), "filename", None)
            place = f" It lies in {other}, which must be beside it." if other else ""
            raise CorruptDataError(f"{path}: {group.name}/{name} is missing.{place}")
        members.append(member)
    return members


def _level(group: Any, path: str, members: set[str]) -> Patchwork:
    times = [_numbered(time, "Channel", path) for time in _numbered(group, "TimePoint", path)]
    volumes = []
    for channel in itertools.chain(*times):
        data, stated = channel["Data"], _texts(channel)
        members.add(holder := os.path.abspath(data.file.filename))
        shape = [
            int(stated.get(f"ImageSize{a}", n)) for a, n in zip("ZYX", data.shape, strict=True)
        ]
        if any(np.greater(shape, data.shape)):
            raise CorruptDataError(f"{holder}: {data.name} is {data.shape}, less than {shape}.")
        volumes.append(Cropped(dataset_cells(data, holder, data.name), whole_box(shape)))
    if len(set(map(len, times))) > 1 or len({volume.shape for volume in volumes}) > 1:
        raise CorruptDataError(f"{path}: the times in {group.name} differ in channels or size.")
    starts = np.array(list(np.ndindex(len(times), len(times[0]), 1, 1, 1)))
    return Patchwork(volumes, starts)


def _texts(holder: Any) -> dict[str, str]:
    """Imaris stores each attribute as an array of single letters."""
    texts = {}
    for name, value in holder.attrs.items():
        parts = np.ravel(value).tolist()
        data = b"".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
        texts[name] = data.decode(errors="replace")
    return texts


def _calibration(info: dict[str, dict[str, str]], shape: tuple[int, ...], path: str) -> Calibration:
    times, channels, *lengths = shape
    image, steps, position = info.get("Image", {}), {}, {}
    unit = unit_name(image.get("Unit", "um").replace("\ufffd", "u"))  # From a Latin-1 micro sign.
    for number, (axis, length) in enumerate(zip("xyz", reversed(lengths), strict=True)):
        if (low := image.get(f"ExtMin{number}")) and (high := image.get(f"ExtMax{number}")):
            steps[axis] = Quantity(abs(float(high) - float(low)) / length, unit)
            position[axis] = Quantity(float(low), unit)
    stamps = [info.get("TimeInfo", {}).get(f"TimePoint{n + 1}", "") for n in range(times)]
    steps |= time_step(list(map(_seconds, stamps)), path)
    described = [_channel(info.get(f"Channel {n}", {})) for n in range(channels)]
    return Calibration(steps, position, described)


def _seconds(stamp: str) -> float:
    try:
        return (
            datetime.fromisoformat(stamp).replace(tzinfo=None) - datetime(2000, 1, 1)
        ).total_seconds()
    except ValueError:
        return np.nan


def _channel(stated: dict[str, str]) -> Channel:
    name, parts = stated.get("Name"), stated.get("Color", "").split()
    color = hex_color(255 * float(part) for part in parts) if len(parts) == 3 else None
    return Channel(None if name == _NO_NAME else name, color)
