"""What the TIFF files of microscopes and slide scanners say in tags and texts of their own."""

from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from shardwise.ome.calibration import Calibration, Channel
from shardwise.ome.units import Quantity, unit_name
from shardwise.sources.acquisition import hex_color, micrometers, time_step
from shardwise.sources.guards import refuse_entities
from shardwise.sources.tiff.scanimage import scanimage_calibration
from shardwise.sources.tiff.series import Field


def micro_manager_plane(series: Any, field: Field) -> dict[str, Any]:
    """What Micro-Manager noted with the first plane at a position."""
    frame = series[field.first_page]
    with tifffile.TiffFile(frame.parent.filehandle.path) as file:
        file.filehandle.seek(frame.offset or file.pages.first.offset)
        noted = tifffile.TiffPage(file, 0).tags.valueof("MicroManagerMetadata")
    return noted if isinstance(noted, dict) else {}


def _micro_manager(file: Any, series: Any, field: Field) -> Calibration:
    summary = (file.micromanager_metadata or {}).get("Summary", {})
    plane = micro_manager_plane(series, field)
    size = plane.get("PixelSizeUm") or summary.get("PixelSize_um") or None  # 0 if uncalibrated.
    steps = micrometers(x=size, y=size, z=abs(float(summary.get("z-step_um") or 0)) or None)
    if (interval := float(summary.get("Interval_ms") or 0)) > 1:  # Else as fast as it could.
        steps["t"] = Quantity(interval / 1000, "second")
    position = micrometers(**{axis: plane.get(f"{axis.upper()}PositionUm") for axis in "zyx"})
    colors = {n: f"{argb & 0xFFFFFF:06X}" for n, argb in enumerate(summary.get("ChColors") or ())}
    channels = [Channel(name, colors.get(n)) for n, name in enumerate(summary.get("ChNames") or ())]
    return Calibration(steps, position, channels)


def _lsm(file: Any, series: Any, field: Field) -> Calibration:
    info = file.lsm_metadata
    shown = info.get("ChannelColors") or {}
    colors = [hex_color(rgba[:3]) for rgba in shown.get("Colors", ())]
    channels = list(map(Channel, shown.get("ColorNames", ()), colors))
    steps = micrometers(1e6, **{axis: info[f"VoxelSize{axis.upper()}"] for axis in "zyx"})
    if info.get("TimeIntervall"):
        steps["t"] = Quantity(info["TimeIntervall"], "second")
    elif "t" in field.axes and not field.position:
        steps |= time_step(info.get("TimeStamps", ()), file.filehandle.path)
    meters = np.zeros(3)
    for letter, name in (("P", "Positions"), ("M", "TilePositions")):
        if isinstance(places := info.get(name), np.ndarray) and len(places):
            meters += places[field.position.get(letter, 0) % len(places)]
    return Calibration(steps, micrometers(1e6, **dict(zip("xyz", meters, strict=True))), channels)


def _stk(file: Any, series: Any, field: Field) -> Calibration:
    stated, steps = file.stk_metadata, {}
    if stated.get("SpatialCalibration"):
        unit = unit_name(stated.get("CalibrationUnits"))
        steps = {axis: Quantity(stated[f"{axis.upper()}Calibration"], unit) for axis in "yx"}
    if "z" in field.axes:
        steps |= micrometers(z=abs(stated["ZDistance"][0]))
    if "t" in field.axes and (times := stated.get("DatetimeCreated")) is not None:
        steps |= time_step((times - times[0]) / np.timedelta64(1, "s"), file.filehandle.path)
    return Calibration(steps)


def _metaseries(file: Any, series: Any, field: Field) -> Calibration:
    plane, steps = file.metaseries_metadata["PlaneInfo"], {}
    if plane.get("spatial-calibration-state"):
        unit = unit_name(plane.get("spatial-calibration-units"))
        steps = {axis: Quantity(plane[f"spatial-calibration-{axis}"], unit) for axis in "yx"}
    x, y, z = map(plane.get, ("stage-position-x", "stage-position-y", "z-position"))
    return Calibration(steps, micrometers(x=x, y=y, z=z), [Channel(plane.get("_IllumSetting_"))])


def _fluoview(file: Any, series: Any, field: Field) -> Calibration:
    steps = {}
    for name, _, _, step, unit in file.fluoview_metadata["Dimensions"]:
        axis = tifffile.TIFF.MM_DIMENSIONS.get(name.upper(), "").lower()
        if axis in tuple("tzyx") and unit_name(unit):
            steps[axis] = Quantity(abs(float(step)), unit_name(unit))
    return Calibration(steps)


def _sis(file: Any, series: Any, field: Field) -> Calibration:
    stated = file.sis_metadata or {}
    return Calibration(micrometers(1e6, x=stated.get("pixelsizex"), y=stated.get("pixelsizey")))


def _zeiss_sem(file: Any, series: Any, field: Field) -> Calibration:
    """The first size is that of the stored image, and the second that of the screen."""
    stated = file.sem_metadata
    if not (found := stated.get("ap_image_pixel_size") or stated.get("ap_pixel_size")):
        return Calibration()
    _, size, unit = found
    return Calibration(dict.fromkeys("yx", Quantity(float(size), unit_name(unit))))


def _fei(file: Any, series: Any, field: Field) -> Calibration:
    scan = file.fei_metadata.get("Scan") or file.fei_metadata.get("EScan", {})
    return Calibration(micrometers(1e6, x=scan.get("PixelWidth"), y=scan.get("PixelHeight")))


def _tvips(file: Any, series: Any, field: Field) -> Calibration:
    stated = file.tvips_metadata
    return Calibration(micrometers(1e-3, x=stated.get("PixelSizeX"), y=stated.get("PixelSizeY")))


def _aperio(file: Any, series: Any, field: Field) -> Calibration:
    pairs = (item.partition("=") for item in file.pages.first.description.split("|"))
    size = {name.strip(): value.replace(",", ".") for name, _, value in pairs}.get("MPP")
    return Calibration(micrometers(x=size, y=size))


def _ndpi(file: Any, series: Any, field: Field) -> Calibration:
    """The scanner gives the image's centre in nanometres, from that of the slide."""
    tags = series.keyframe.tags
    return Calibration(position=micrometers(1e-3, x=tags.valueof(65422), y=tags.valueof(65423)))


def _qpi(file: Any, series: Any, field: Field) -> Calibration:
    channels = []
    for page in series:
        refuse_entities(page.description, file.filehandle.path)
        root = ElementTree.fromstring(page.description)
        color = root.findtext("Color")
        label = root.findtext("Biomarker") or root.findtext("Name")
        channels.append(Channel(label, color and hex_color(map(int, color.split(",")))))
    return Calibration(channels=channels)


def _scn(file: Any, series: Any, field: Field) -> Calibration:
    """An image's view is its place on the slide, in nanometres."""
    for image in ElementTree.fromstring(file.pages.first.description).iterfind("*/{*}image"):
        pages = [int(level.attrib["ifd"]) for level in image.iterfind("{*}pixels/{*}dimension")]
        if series.keyframe.index in pages and (view := image.find("{*}view")) is not None:
            lengths = {"x": series.keyframe.imagewidth, "y": series.keyframe.imagelength}
            sizes = {a: float(view.attrib[f"size{a.upper()}"]) / n for a, n in lengths.items()}
            corner = {axis: view.get(f"offset{axis.upper()}") for axis in "yx"}
            channels = [
                Channel(channel.get("name"), channel.get("rgb", "")[-6:].upper() or None)
                for channel in image.iterfind(".//{*}channelSettings/{*}channel")
            ]
            steps = micrometers(1e-3, **sizes, z=view.get("spacingZ"))
            return Calibration(steps, micrometers(1e-3, **corner), channels)
    return Calibration()


def _philips(file: Any, series: Any, field: Field) -> Calibration:
    level = "DataObject[@ObjectType='PixelDataRepresentation']"
    root = ElementTree.fromstring(file.philips_metadata)
    spacing = root.findtext(f".//{level}/Attribute[@Name='DICOM_PIXEL_SPACING']", "")
    y, x = spacing.replace('"', "").split()
    return Calibration(micrometers(1e3, x=x, y=y))


def _ventana(file: Any, series: Any, field: Field) -> Calibration:
    xml = series.keyframe.tags.valueof("XMP", b"").rstrip(b"\0").decode()
    refuse_entities(xml, file.filehandle.path)
    size = next(ElementTree.fromstring(xml).iter("iScan")).get("ScanRes")
    return Calibration(micrometers(x=size, y=size))


Dialect = Callable[[Any, Any, Field], Calibration]


def _of_first_series(read: Dialect) -> Dialect:
    """A thumbnail or a label has neither the size nor the channels that the file states."""

    def read_first(file: Any, series: Any, field: Field) -> Calibration:
        return read(file, series, field) if series is file.series[0] else Calibration()

    return read_first


# By tifffile's flags, such as `is_lsm`. The first that the file has counts.
DIALECTS: dict[str, Dialect] = {
    "micromanager": _micro_manager,
    "scanimage": lambda file, series, field: scanimage_calibration(series.keyframe),
    "stk": _stk,
    "metaseries": _metaseries,
    "fluoview": _fluoview,
    "ndpi": _ndpi,
    "scn": _scn,
    "lsm": _of_first_series(_lsm),
    "sis": _of_first_series(_sis),
    "sem": _of_first_series(_zeiss_sem),
    "fei": _of_first_series(_fei),
    "tvips": _of_first_series(_tvips),
    "svs": _of_first_series(_aperio),
    "qpi": _of_first_series(_qpi),
    "philips": _of_first_series(_philips),
    "bif": _of_first_series(_ventana),
}
