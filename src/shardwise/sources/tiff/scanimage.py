"""ScanImage's files, whose frames tifffile takes for one z-stack even where they are a movie."""

import functools
import math
from typing import Any

import tifffile

from shardwise.format.documents import Document
from shardwise.ome.calibration import Calibration, Channel
from shardwise.ome.units import Quantity
from shardwise.sources.acquisition import micrometers


def scanimage_series(file: Any) -> Any:
    """The pages run through the channels, the frames of a slice, the slices and the volumes."""
    first, settings = file.pages.first, _settings(file.pages.first)
    channels = len(_saved_channels(settings))
    slices, frames = _slices(settings), 1
    if slices > 1 and not settings.get("hFastZ.enable"):
        averaged = settings.get("hScan2D.logAverageFactor") or 1
        frames = max(1, int(min(settings.get("hStackManager.framesPerSlice", 1), 1e9) // averaged))
    file.pages.useframes = True
    pages = list(file.pages)
    volumes = math.ceil(len(pages) / (per_volume := slices * frames * channels))
    pages += [None] * (volumes * per_volume - len(pages))
    axes = "IZTC" if frames > 1 else "TZIC"
    shape = (volumes, slices, frames, channels, *first.shape)
    return tifffile.TiffPageSeries(pages, shape, first.dtype, axes + first.axes, kind="scanimage")


def scanimage_calibration(page: Any) -> Calibration:
    """The pixel size is in the resolution tags."""
    settings = _settings(page)
    names = ("hStackManager.actualStackZStepSize", "hStackManager.stackZStepSize")
    depth = next(
        (settings[name] for name in names if isinstance(settings.get(name), int | float)), 0
    )
    steps = micrometers(z=abs(depth) or None)
    if _slices(settings) > 1 and settings.get("hFastZ.enable"):
        period = 1 / (settings.get("hRoiManager.scanVolumeRate") or math.inf)
    else:
        averaged = settings.get("hScan2D.logAverageFactor") or 1
        period = settings.get("hRoiManager.scanFramePeriod", 0) * averaged
    steps |= {"t": Quantity(period, "second")} if period else {}
    labels = dict(enumerate(_listed(settings.get("hChannels.channelName", [])), 1))
    return Calibration(steps, {}, [Channel(labels.get(n)) for n in _saved_channels(settings)])


def _settings(page: Any) -> Document:
    return _parsed(page.software if page.software.startswith("SI.") else page.description)


@functools.lru_cache(1)
def _parsed(text: str) -> Document:
    """By their names after "SI."; the first versions have "state." there."""
    parsed = tifffile.matlabstr2py(text)
    items = parsed.items() if isinstance(parsed, dict) else ()
    return {name.rpartition("SI.")[2]: value for name, value in items}


def _saved_channels(settings: Document) -> list[int]:
    count = settings.get("state.acq.numberOfChannelsSave", 1)
    return _listed(settings.get("hChannels.channelSave", [])) or list(range(1, count + 1))


def _slices(settings: Document) -> int:
    """With the frames that are taken while the focus flies back."""
    names = ["hStackManager.actualNumSlices", "hStackManager.numSlices"]
    if settings.get("hFastZ.enable"):
        names[:0] = "hStackManager.numFramesPerVolumeWithFlyback", "hFastZ.numFramesPerVolume"
    count = next((settings[name] for name in names if settings.get(name)), 1)
    return int(count) if settings.get("hStackManager.enable", True) else 1


def _listed(value: Any) -> list[Any]:
    """MATLAB writes one value alone, and several as a row or a column."""
    return (
        [item for part in value for item in _listed(part)] if isinstance(value, list) else [value]
    )
