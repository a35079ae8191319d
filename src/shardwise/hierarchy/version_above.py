"""An OME-Zarr hierarchy has one version, so what is added to one takes that."""

import warnings
from contextlib import suppress
from dataclasses import replace

from shardwise.copying.dataset import Dataset
from shardwise.errors import MetadataError, StoreError
from shardwise.format import ome
from shardwise.format.documents import V3_KEY, Document
from shardwise.nodes.documents import read_document
from shardwise.stores.base import Store


def in_version_above(dataset: Dataset, place: Store) -> Dataset:
    """The dataset as it is to be stored at `place`."""
    if not ome.has_keys(dataset.groups.get("", {})) or not (above := _keys_above(place)):
        return dataset
    groups = dict(dataset.groups)
    for path, attributes in groups.items():
        with suppress(*ome.UNTIDY):
            groups[path] = ome.in_version_of(attributes, above)
    if (own := ome.version_of(groups[""])) != (theirs := ome.version_of(above) or own):
        warnings.warn(
            f"{place} stays OME-Zarr {own}, within a hierarchy of {theirs}. Some readers refuse "
            "mixed versions.",
            stacklevel=1,
        )
    return replace(dataset, groups=groups)


def _keys_above(group: Store) -> Document:
    """The attributes of a label's image, or of a field's well."""
    parent = group.parent()
    for place in filter(None, (parent and parent.parent(), parent)):
        with suppress(MetadataError, StoreError):  # What lies above may be none of the user's.
            attributes = (found := read_document(place, V3_KEY)) and found[0].get("attributes")
            if isinstance(attributes, dict) and ome.has_keys(attributes):
                return attributes
    return {}
