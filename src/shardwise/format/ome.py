"""What the attributes of OME-Zarr groups mean, in versions 0.1 to 0.6."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from posixpath import join, normpath
from typing import Any, NamedTuple

from shardwise.errors import MetadataError
from shardwise.format.documents import Document

VERSION = "0.5"  # The one that we write.
AXIS_ORDER = "tczyx"
WIDENED = {"bool": "uint8", "float16": "float32"}  # What OME-TIFF has for types that it lacks.
LABELS = "labels"  # The group in an image that holds its label images.
XML_NAME = "METADATA.ome.xml"
# What the functions here may raise for keys that are not valid.
UNTIDY = (KeyError, TypeError, ValueError, AttributeError, IndexError)

_SET_ASIDE = "unlisted_datasets"
_LEVEL_OF_0_6 = {"coordinateTransformations": [{"output": {"name": "physical"}}]}
_AXIS_TYPES = {
    **dict.fromkeys(["t", "time"], "time"),
    **dict.fromkeys(["c", "channel"], "channel"),
    **dict.fromkeys(["z", "y", "x"], "space"),
}


@dataclass(frozen=True)
class Level:
    """Along each axis, the centre of cell `i` lies at `translation + i * scale`."""

    path: str
    scale: tuple[float, ...]
    translation: tuple[float, ...]

    def coarsened(self, path: str, factors: Sequence[float]) -> "Level":
        """A coarse cell's centre lies amid those of the cells that it covers."""
        steps = list(zip(self.scale, self.translation, factors, strict=True))
        return Level(
            path,
            tuple(size * factor for size, _, factor in steps),
            tuple(shift + size * (factor - 1) / 2 for size, shift, factor in steps),
        )


@dataclass(frozen=True)
class Image:
    axes: tuple[Document, ...]  # Each has a "name", and may have a "type" and a "unit".
    levels: tuple[Level, ...]  # The largest first.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis["name"] for axis in self.axes)


class ChannelDisplay(NamedTuple):
    """How a channel is shown. None stands for what is not said, or is unusable."""

    name: str | None = None
    color: str | None = None  # Such as "#00ff00".
    window: tuple[float, float] | None = None
    visible: bool | None = None


def has_keys(attributes: Mapping[str, Any]) -> bool:
    """Whether a group has OME keys in the form of 0.5 and later."""
    return isinstance(attributes.get("ome"), dict)


def version_of(attributes: Mapping[str, Any]) -> Any:
    """None before 0.5, where each key had a version of its own."""
    return attributes["ome"].get("version") if has_keys(attributes) else None


def with_keys(attributes: Mapping[str, Any], keys: Document) -> Document:
    """A group's attributes with these OME keys added or replaced."""
    old = attributes["ome"] if has_keys(attributes) else {}
    return {**attributes, "ome": {"version": VERSION} | old | keys}


def with_keys_of(attributes: Mapping[str, Any], model: Mapping[str, Any]) -> Document:
    """The OME keys become those of `model`, which is upgraded. Other attributes stay."""
    moved = model["ome"].keys() - model.keys()  # From where 0.4 has them.
    return {key: v for key, v in attributes.items() if key not in moved} | {"ome": model["ome"]}


def ome_of(attributes: Mapping[str, Any]) -> Document:
    """The OME keys, which from 0.5 on lie under "ome". Before, they lie among all others."""
    ome = attributes.get("ome")
    return dict(ome if isinstance(ome, dict) else attributes)


def multiscales_of(attributes: Mapping[str, Any]) -> list[Document]:
    """Other conventions use the key "multiscales" too; their entries are left out."""
    return [
        entry
        for entry in _items(ome_of(attributes), "multiscales")
        if _paths(entry, "datasets") and len(_paths(entry, "datasets")) == len(entry["datasets"])
    ]


def read_image(attributes: Mapping[str, Any], where: str) -> Image | None:
    """A group's first multiscale image, with the transforms that its levels share applied."""
    if not (entries := multiscales_of(attributes)):
        return None
    try:
        axes = read_axes(entries[0])
        shared = entries[0].get("coordinateTransformations") or []
        if "coordinateSystems" in entries[0]:  # There, these lead on to other systems.
            shared = []
        return Image(axes, tuple(read_level(d, len(axes), shared) for d in entries[0]["datasets"]))
    except UNTIDY as error:
        raise MetadataError(f"{where}: cannot use the multiscales metadata: {error!r}.") from error


def read_axes(multiscale: Document) -> tuple[Document, ...]:
    """Before 0.3 there were always five axes, and in 0.3 they were only names."""
    system = _own_system(multiscale)
    axes = system["axes"] if system else multiscale.get("axes") or AXIS_ORDER
    return tuple(
        new_axis(axis) if isinstance(axis, str) else new_axis(axis["name"]) | axis for axis in axes
    )


def _own_system(multiscale: Document) -> Document | None:
    """From 0.6 on, the coordinate system that the levels name as their output."""
    if not (systems := multiscale.get("coordinateSystems")):
        return None
    output = _first_step(multiscale["datasets"][0]).get("output")
    name = output.get("name") if isinstance(output, dict) else output
    named = [system for system in systems if system.get("name") == name]
    if not named and len(systems) > 1:
        raise ValueError(f"the levels' output {name!r} is none of the coordinate systems")
    own: Document = (named or systems)[0]
    return own


def _first_step(dataset: Document) -> Document:
    step: Document = (dataset.get("coordinateTransformations") or [{}])[0]
    return step


def read_level(dataset: Document, rank: int, shared: Sequence[Document] = ()) -> Level:
    scale, translation = [1.0] * rank, [0.0] * rank
    for outer in [*(dataset.get("coordinateTransformations") or []), *shared]:
        for step in outer.get("transformations", [outer]):
            factors = list(map(float, step.get("scale", [1] * rank)))
            shifts = list(map(float, step.get("translation", [0] * rank)))
            scale = [a * b for a, b in zip(scale, factors, strict=True)]
            translation = [a * b + c for a, b, c in zip(translation, factors, shifts, strict=True)]
    return Level(str(dataset["path"]), tuple(scale), tuple(translation))


def member_path(group: str, name: object) -> str:
    """The path of what a group's keys name. Writers also spell a level 0, "/0" or "./0"."""
    return normpath(join(group, str(name).lstrip("/")))


def first_level_path(attributes: Mapping[str, Any]) -> str:
    return level_paths(multiscales_of(attributes)[0])[0]


def own_levels(attributes: Mapping[str, Any], rank: int) -> list[Level]:
    """Without the transforms that all levels share, so that new levels can follow from them."""
    return [read_level(level, rank) for level in multiscales_of(attributes)[0]["datasets"]]


def without_coarser_levels(attributes: Document) -> Document:
    """The first multiscale image keeps only its largest level."""
    first = multiscales_of(attributes := copy.deepcopy(attributes))[0]
    del first["datasets"][1:]
    first.pop("metadata", None)  # It tells how the old levels were made.
    return attributes


def with_more_levels(
    attributes: Document, levels: Sequence[Level], method: str | None = None
) -> Document:
    """`method` says how all of the coarser levels were made."""
    first = multiscales_of(attributes := copy.deepcopy(attributes))[0]
    first["datasets"] += [dump_level(level, like=first["datasets"][0]) for level in levels]
    first |= {"type": method} if method and levels else {}
    return attributes


def for_result(attributes: Document) -> Document:
    """What holds for an image that is computed from this one's largest level, in other channels."""
    if not multiscales_of(attributes):
        return attributes
    attributes = without_coarser_levels(attributes)
    keys = attributes["ome"] if has_keys(attributes) else attributes
    keys["multiscales"] = multiscales_of(attributes)[:1]
    keys.pop("omero", None)
    keys.pop("image-label", None)
    return attributes


def with_level(attributes: Document, axes: Sequence[Document], level: Level) -> Document:
    """The first multiscale image gets these axes, and this one level with all its transforms."""
    first = multiscales_of(attributes := copy.deepcopy(attributes))[0]
    first["datasets"] = [dump_level(level, like=first["datasets"][0])]
    if not (system := _own_system(first)):
        first["axes"] = list(axes)
        first.pop("coordinateTransformations", None)
    elif tuple(axes) != read_axes(first):  # The ways to other systems begin at the old axes.
        first["coordinateSystems"] = [system | {"axes": list(axes)}]
        first.pop("coordinateTransformations", None)
    return attributes


def with_display_of(attributes: Document, model: Document, windows: Document | None) -> Document:
    """Channels and labels are shown as in `model`, or with the `windows` of another "omero"."""
    keys = {key: v for key, v in ome_of(model).items() if key in ("omero", "image-label")}
    if windows is not None:
        pairs = zip(
            _items(keys.get("omero"), "channels"), windows["omero"]["channels"], strict=True
        )
        listed = [
            old | {"window": new["window"]} if isinstance(old, dict) else new for old, new in pairs
        ]
        keys = {"omero": {"channels": listed}}
    return with_keys(attributes, keys)


def set_aside_levels(multiscale: Document, count: int) -> None:
    """List only `count` levels, and keep the others' entries in the free-form "metadata"."""
    levels, free = multiscale["datasets"], multiscale.get("metadata")
    kept = free if isinstance(free, dict) else {"text": free} if free else {}
    multiscale |= {"datasets": levels[:count], "metadata": kept | {_SET_ASIDE: levels[count:]}}


def level_paths(multiscale: Document) -> list[str]:
    """Those that are set aside too."""
    return _paths(multiscale, "datasets") + _paths(multiscale.get("metadata"), _SET_ASIDE)


def is_label(attributes: Mapping[str, Any]) -> bool:
    return "image-label" in ome_of(attributes)


def as_label(attributes: Mapping[str, Any]) -> Document:
    return with_keys(attributes, {} if is_label(attributes) else {"image-label": {}})


def label_like(image: Mapping[str, Any], name: str) -> Document:
    """The attributes of a label that has an image's axes and levels, and nothing else of it."""
    multiscale = {key: v for key, v in multiscales_of(image)[0].items() if key != "type"}
    keys = {"version": version_of(image) or VERSION, "multiscales": [multiscale | {"name": name}]}
    return {"ome": keys | {"image-label": {"source": {"image": "../../"}}}}


def with_label(attributes: Mapping[str, Any], name: str) -> Document:
    """The attributes of a "labels" group that names one more label image."""
    return with_keys(attributes, {"labels": list(dict.fromkeys([*label_paths(attributes), name]))})


def without_label(attributes: Mapping[str, Any], name: str) -> Document:
    return with_keys(attributes, {"labels": [n for n in label_paths(attributes) if n != name]})


def label_paths(attributes: Mapping[str, Any]) -> list[str]:
    """The label images of an image's "labels" group."""
    return [name for name in _items(ome_of(attributes), "labels") if isinstance(name, str)]


def well_paths(attributes: Mapping[str, Any]) -> list[str]:
    """The wells of a plate, such as "B/03"."""
    return _paths(ome_of(attributes).get("plate"), "wells")


def field_paths(attributes: Mapping[str, Any]) -> list[str]:
    """The images of a well."""
    return _paths(ome_of(attributes).get("well"), "images")


def is_plate(attributes: Mapping[str, Any]) -> bool:
    """A lone well counts too."""
    return any(isinstance(ome_of(attributes).get(key), dict) for key in ("plate", "well"))


def is_series(attributes: Mapping[str, Any]) -> bool:
    """Whether a group holds images named "0", "1" and so on, as bioformats2raw writes them."""
    return "bioformats2raw.layout" in ome_of(attributes)


def member_paths(attributes: Mapping[str, Any]) -> Iterator[str]:
    """All that a group's keys say may lie below it, but for the images of a series."""
    for multiscale in multiscales_of(attributes):
        yield from (LABELS, *level_paths(multiscale))
    yield from (*label_paths(attributes), *well_paths(attributes), *field_paths(attributes))
    if is_series(attributes):
        yield f"OME/{XML_NAME}"


def well_positions(attributes: Mapping[str, Any], where: str) -> dict[str, tuple[int, int]]:
    """Each well's row and column, by its path. Before 0.4 only the path tells them."""
    if (plate := ome_of(attributes).get("plate")) is None:
        return {"": (0, 0)}
    try:
        rows, columns = (
            {str(item["name"]): n for n, item in enumerate(plate[key])}
            for key in ("rows", "columns")
        )
        positions = {}
        for well in plate["wells"]:
            row, _, column = str(well["path"]).partition("/")
            positions[str(well["path"])] = (
                int(well["rowIndex"]) if "rowIndex" in well else rows[row],
                int(well["columnIndex"]) if "columnIndex" in well else columns[column],
            )
    except (KeyError, TypeError, ValueError) as error:
        raise MetadataError(f"{where}: cannot use the plate's metadata: {error!r}.") from error
    return positions


def read_channels(attributes: Mapping[str, Any]) -> list[ChannelDisplay]:
    listed = _items(ome_of(attributes).get("omero"), "channels")
    return [
        _read_channel(entry) if isinstance(entry, dict) else ChannelDisplay() for entry in listed
    ]


def _read_channel(entry: Document) -> ChannelDisplay:
    color, window = re.fullmatch("#?([0-9a-f]{6})", str(entry.get("color")).lower()), None
    with suppress(KeyError, TypeError, ValueError):
        start, end = (float(entry["window"][key]) for key in ("start", "end"))
        window = (start, end) if 0 < end - start < math.inf else None
    name = str(entry["label"]) if entry.get("label") else None
    return ChannelDisplay(
        name, f"#{color[1]}" if color else None, window, bool(entry.get("active", True))
    )


def label_colors(attributes: Mapping[str, Any]) -> dict[int, list[float]]:
    """RGBA from 0 to 1, by label. It is only advice, so whatever is unusable is left out."""
    colors = {}
    for entry in _items(ome_of(attributes).get("image-label"), "colors"):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            rgba = [float(part) / 255 for part in _items(entry, "rgba")]
            if len(rgba) == 4 and all(0 <= part <= 1 for part in rgba):
                colors[int(entry["label-value"])] = rgba
    return colors


def shrinkage(length: int, coarse_length: int) -> float:
    """The factor between two levels, which is whole if only rounding keeps it from that."""
    ratio = max(1, length) / max(1, coarse_length)
    wholes = (2 ** round(math.log2(ratio)), max(1, round(ratio)))
    return float(next((n for n in wholes if abs(length / n - coarse_length) < 1), ratio))


def new_axis(name: str, unit: str | None = None) -> Document:
    axis = {"name": name, "type": _AXIS_TYPES.get(name.lower()), "unit": unit}
    return {key: value for key, value in axis.items() if value}


def dump_level(level: Level, like: Document | None = None) -> Document:
    """In the form of 0.6 if the level `like` has that."""
    steps: list[Document] = [{"type": "scale", "scale": list(level.scale)}]
    if any(level.translation):
        steps.append({"type": "translation", "translation": list(level.translation)})
    model = _first_step(like or {})
    if "output" in model:
        source = level.path if isinstance(model.get("input"), str) else {"path": level.path}
        whole = {"type": "sequence", "transformations": steps} if len(steps) > 1 else steps[0]
        steps = [whole | {"input": source, "output": model["output"]}]
    return {"path": level.path, "coordinateTransformations": steps}


def dump_image(image: Image) -> Document:
    """What a new image has under "ome"."""
    multiscale = {"axes": list(image.axes), "datasets": list(map(dump_level, image.levels))}
    return {"version": VERSION, "multiscales": [multiscale]}


def in_version_of(attributes: Document, above: Mapping[str, Any]) -> Document:
    """Keys of 0.5 take the version and form of a later group above: a hierarchy has one version."""
    version = version_of(above)
    if version_of(attributes) != VERSION or not str(version).startswith("0.6"):
        return attributes
    attributes = with_keys(copy.deepcopy(attributes), {"version": version})
    models = (entry["datasets"][0] for entry in multiscales_of(above))
    like = next((level for level in models if "output" in _first_step(level)), _LEVEL_OF_0_6)
    output = _first_step(like)["output"]
    for entry in multiscales_of(attributes):
        axes, shared = read_axes(entry), entry.pop("coordinateTransformations", None) or []
        levels = [read_level(level, len(axes), shared) for level in entry["datasets"]]
        name = output["name"] if isinstance(output, dict) else output
        entry.pop("axes", None)
        entry["coordinateSystems"] = [{"name": name, "axes": list(axes)}]
        entry["datasets"] = [dump_level(level, like) for level in levels]
    return attributes


def archive_comment(version: str) -> Document:
    """What RFC-9 asks for as the comment of a ZIP file whose metadata comes first."""
    return {"ome": {"version": version, "zipFile": {"centralDirectory": {"jsonFirst": True}}}}


def _items(holder: Any, key: str) -> list[Any]:
    items = holder.get(key) if isinstance(holder, dict) else None
    return items if isinstance(items, list) else []


def _paths(holder: Any, key: str) -> list[str]:
    items = _items(holder, key)
    return [str(item["path"]) for item in items if isinstance(item, dict) and "path" in item]
