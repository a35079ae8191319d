"""The folders of Yokogawa's CellVoyager, whose XML files give each plane its place."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

import numpy as np

from shardwise.errors import ArgumentError, CorruptDataError, MetadataError, NotFoundError
from shardwise.ome.calibration import Channel
from shardwise.ome.new_plate import WellPlace
from shardwise.ome.units import Quantity
from shardwise.sources.acquisition import time_step
from shardwise.sources.planes.places import FilePlaces, Label, Site, Slot
from shardwise.text import first_of

RECORDS, DETAIL = "MeasurementData.mlf", "MeasurementDetail.mrf"
# The folder's other images correct for shading and dark current.
PLANE_NAME = re.compile(r"_T\d+F\d+L\d+A\d+Z\d+C\d+\.tiff?$", re.IGNORECASE)

# Positions are rounded to 0.1 µm, which moves one from another by less than that.
_POSITION_ERROR = 0.09
_SAME_PLACE = 5  # In micrometres.
_MOST_SKIPPED = 100  # For each time point or plane that is there.

_XmlAttributes = dict[str, str]


class _Record(NamedTuple):
    name: str
    site: Site
    time_point: int
    channel: int
    action: int
    plane: int
    time: str
    stage: tuple[float, ...]  # z, y and x, in micrometres.


def place_by_records(folder: Path, names: Collection[str]) -> FilePlaces:
    """`names` are those of the folder's files."""
    name_of = {name.lower(): name for name in names}
    if DETAIL.lower() not in name_of:
        raise NotFoundError(
            f"{folder} has {RECORDS} but no {DETAIL}, which holds the pixel size. Restore it, or "
            "give a pattern."
        )
    detail = _elements(folder / name_of[DETAIL.lower()])
    records = _of_present_wells(
        _read_records(folder / name_of[RECORDS.lower()]), folder, set(names)
    )
    plate = next(iter(detail["MeasurementSamplePlate"]), {}).get("Name")
    is_timed = len({record.time_point for record in records}) > 1
    axes = "tcz" if is_timed else "cz"  # Fractal's tasks expect c and z at any length.
    placed = FilePlaces(str(folder), plate or folder.name, axes, set("tcz"))
    placed.position_error = _POSITION_ERROR
    placed.every = {
        "t": _every({record.time_point for record in records}, "TimePoint", folder),
        "z": _every({record.plane for record in records}, "ZIndex", folder),
    }
    _warn_of_moves(records, folder)

    # Where a field was imaged with one channel in several actions, each is a channel of its own.
    uses = {(record.site, record.channel, record.action) for record in records}
    by_action = len(uses) > len({use[:2] for use in uses})
    firsts: dict[Label, _Record] = {}
    for record in sorted(records, key=lambda r: (r.time_point, r.channel, r.action, r.plane)):
        channel = (record.channel, record.action if by_action else 0)
        slot = Slot(record.time_point, channel, record.plane)
        placed.add(record.site, slot, os.path.join(folder, record.name))
        firsts.setdefault(channel, record)
        if record.site not in placed.positions:
            z, y, x = (Quantity(length, "micrometer") for length in record.stage)
            # The stage's Y points up, and an image's y down.
            placed.positions[record.site] = {"z": z, "y": y._replace(value=-y.value), "x": x}

    settings = _channel_settings(folder, detail, name_of)
    placed.channels = {c: _channel(firsts[c], settings, by_action) for c in sorted(firsts)}
    used = {record.channel for record in firsts.values()}
    placed.steps = _pixel_size(folder / DETAIL, detail, used) | _stack_steps(records)
    return placed


def _read_records(path: Path) -> list[_Record]:
    records, failures = [], list[str]()
    sites: dict[tuple[str, ...], Site] = {}

    def take(tag: str, told: _XmlAttributes, text: str) -> None:
        if tag != "MeasurementRecord":
            return
        if told.get("Type") != "IMG":
            failures.extend([text] * (told.get("Type") == "ERR"))
            return
        try:
            if (key := (told["Row"], told["Column"], told["FieldIndex"])) not in sites:
                sites[key] = Site(WellPlace(int(key[0]), int(key[1])), str(int(key[2])))
            numbers = (int(told[name]) for name in ("TimePoint", "Ch", "ActionIndex", "ZIndex"))
            point, channel, action, plane = numbers
            stage = (float(told.get("Z", 0)), float(told["Y"]), float(told["X"]))
        except (KeyError, ValueError) as error:
            raise MetadataError(f"{path}: cannot use the record of {text}: {error!r}.") from error
        time = told.get("Time", "")
        records.append(_Record(text, sites[key], point, channel, action, plane, time, stage))

    _parse(path, take)
    if not records:
        raise MetadataError(f"{path} lists no image.")
    if failures:
        warnings.warn(
            f"{path}: the microscope reports errors ({len(failures):,}), first {failures[0]!r}.",
            stacklevel=2,
        )
    return records


def _of_present_wells(records: list[_Record], folder: Path, names: set[str]) -> list[_Record]:
    """A copy of some wells is whole as far as it goes. A well that lacks some files is not."""
    wells = {record.site.well for record in records if record.name in names}
    absent = [record for record in records if record.name not in names]
    if lost := [record.name for record in absent if record.site.well in wells or not wells]:
        raise NotFoundError(f"{folder} is missing {first_of(lost)}, which {RECORDS} lists.")
    if left := sorted({record.site.well for record in absent if record.site.well}):
        warnings.warn(
            f"{folder} has no file of the wells {', '.join(well.path for well in left)}, such as "
            f"{absent[0].name}, so they are left out.",
            stacklevel=2,
        )
    return [record for record in records if record.site.well in wells]


def _every(numbers: set[int], name: str, folder: Path) -> range:
    """With those that were skipped, as after an autofocus error, or later ones would shift."""
    if (first := min(numbers)) + _MOST_SKIPPED * len(numbers) < (last := max(numbers)):
        raise MetadataError(
            f"{folder / RECORDS}: {name} runs from {first} to {last}, but has only {len(numbers)} "
            "values. To convert just those, give a pattern."
        )
    return range(first, last + 1)


def _warn_of_moves(records: list[_Record], folder: Path) -> None:
    """Each timeline numbers its own fields, so one number may stand for several places."""
    firsts: dict[Site, _Record] = {}
    for record in records:
        first = firsts.setdefault(record.site, record)
        if (distance := math.dist(first.stage[1:], record.stage[1:])) > _SAME_PLACE:
            warnings.warn(
                f"{folder}: {first.name} and {record.name} lie {distance:.4g} µm apart, yet have "
                "the same field number, and so become parts of one field.",
                stacklevel=2,
            )
            return


def _pixel_size(
    path: Path, detail: dict[str, list[_XmlAttributes]], used: set[int]
) -> dict[str, Quantity]:
    try:
        sizes = {
            (float(told["VerticalPixelDimension"]), float(told["HorizontalPixelDimension"]))
            for told in detail["MeasurementChannel"]
            if int(told["Ch"]) in used
        }
    except (KeyError, ValueError) as error:
        raise MetadataError(f"{path}: cannot use a channel's pixel size: {error!r}.") from error
    if len(sizes) > 1:
        raise ArgumentError(
            f"{path}: the channels have the pixel sizes {sorted(sizes)}, and an image has one. "
            "Pick the channels of one size with a pattern."
        )
    if not sizes or not all(0 < length < math.inf for length in next(iter(sizes))):
        raise MetadataError(f"{path} states no pixel size for the channels that were imaged.")
    return {axis: Quantity(n, "micrometer") for axis, n in zip("yx", sizes.pop(), strict=True)}


def _stack_steps(records: list[_Record]) -> dict[str, Quantity]:
    """From the first field that has a stack or a time series."""
    stacks, series = defaultdict(list), defaultdict(list)
    for r in records:
        stacks[r.site, r.channel, r.action, r.time_point].append((r.plane, r.stage[0]))
        if r.plane == 1 and r.time:
            series[r.site, r.channel, r.action].append((r.time_point, r.time))
    steps = {}
    depths = {round(_slope(stack), 2): len(stack) for stack in stacks.values() if len(stack) > 1}
    if len(depths) > 1 and max(depths) > 1.1 * min(depths):
        warnings.warn(
            f"{RECORDS}: the stacks have steps from {min(depths)} to {max(depths)} µm. That of the "
            "deepest is kept for all.",
            stacklevel=2,
        )
    if depths:
        steps["z"] = Quantity(_slope(max(stacks.values(), key=len)), "micrometer")
    if len(times := max(series.values(), key=len, default=[])) > 1:
        points, seconds = np.transpose(sorted(_in_seconds(times)))
        every = np.interp(np.arange(points[0], points[-1] + 1), points, seconds - seconds[0])
        steps |= time_step(every.round(6), RECORDS)
    return steps


def _slope(points: list[tuple[int, float]]) -> float:
    (first, start), *_, (last, end) = sorted(points)
    return round(abs(end - start) / max(1, last - first), 6)


def _in_seconds(times: list[tuple[int, str]]) -> Iterator[tuple[int, float]]:
    for point, text in times:
        try:
            yield point, datetime.fromisoformat(text).timestamp()
        except ValueError as error:
            raise MetadataError(f"{RECORDS}: {text!r} is no time.") from error


def _channel_settings(
    folder: Path, detail: dict[str, list[_XmlAttributes]], name_of: dict[str, str]
) -> dict[str, _XmlAttributes]:
    """By channel number, from the measurement's settings if they were saved with it."""
    told = next(iter(detail["MeasurementDetail"]), {}).get("MeasurementSettingFileName", "")
    channels = _elements(folder / name)["Channel"] if (name := name_of.get(told.lower())) else []
    targets = [channel.get("Target") for channel in channels]
    return {
        channel.get("Ch", ""): channel | ({} if targets.count(target) == 1 else {"Target": ""})
        for channel, target in zip(channels, targets, strict=True)
    }


def _channel(first: _Record, settings: dict[str, _XmlAttributes], by_action: bool) -> Channel:
    told, code = settings.get(str(first.channel), {}), f"A{first.action:02}_C{first.channel:02}"
    color = re.fullmatch("#(?:[0-9A-F]{2})?([0-9A-F]{6})", told.get("Color", "").upper())
    label = code if by_action else told.get("Target") or code
    return Channel(label, color[1] if color else None, wavelength_id=code)


def _elements(path: Path) -> dict[str, list[_XmlAttributes]]:
    found = defaultdict(list)
    _parse(path, lambda tag, attributes, _: found[tag].append(attributes))
    return found


def _parse(path: Path, take: Callable[[str, _XmlAttributes, str], object]) -> None:
    """Give each element's name, attributes and text to `take`, without building a tree."""
    parser = expat.ParserCreate()
    opened: list[_XmlAttributes] = []
    texts: list[str] = []

    def start(tag: str, attributes: _XmlAttributes) -> None:
        opened.append({name.rpartition(":")[2]: value for name, value in attributes.items()})
        texts.clear()

    def refuse_entities(*_: object) -> None:
        raise MetadataError(f"{path} declares a document type. XML entities are not expanded.")

    parser.StartElementHandler, parser.CharacterDataHandler = start, texts.append
    parser.EndElementHandler = lambda tag: take(
        tag.rpartition(":")[2], opened.pop(), "".join(texts).strip()
    )
    parser.StartDoctypeDeclHandler = refuse_entities
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
    except (expat.ExpatError, LookupError) as error:
        raise CorruptDataError(f"{path} is damaged or cut short: {error}.") from error
