"""OME-Zarr 0.5 and 0.6 become 0.4, the last version for Zarr v2."""

import copy
import warnings

from shardwise.format import ome
from shardwise.format.documents import Document

_VERSION = "0.4"
_VERSIONED = ("plate", "well", "image-label", "omero")


def downgraded(attributes: Document, where: str) -> Document:
    """A group's attributes with the OME keys among the others, each with a version of its own."""
    if not ome.has_keys(attributes):
        return attributes
    keys = copy.deepcopy(ome.ome_of(attributes))
    keys.pop("version", None)
    for multiscale in ome.multiscales_of(keys):
        if "coordinateSystems" in multiscale:
            _to_one_system(multiscale, where)
        multiscale["version"] = _VERSION
    for key in _VERSIONED:
        if isinstance(keys.get(key), dict):
            keys[key]["version"] = _VERSION
    return {key: value for key, value in attributes.items() if key != "ome"} | keys


def _to_one_system(multiscale: Document, where: str) -> None:
    image = ome.read_image({"multiscales": [multiscale]}, where)
    assert image
    del multiscale["coordinateSystems"]
    if multiscale.pop("coordinateTransformations", None):
        warnings.warn(
            f"{where}: OME-Zarr 0.4 has one coordinate system, so the others are left out.",
            stacklevel=2,
        )
    multiscale |= {"axes": list(image.axes), "datasets": list(map(ome.dump_level, image.levels))}
