"""Statistics describe the stored shards of an array, and so are of no use beside a conversion."""

import warnings
from dataclasses import replace
from typing import TypeVar

from shardwise.conversion.dataset import Dataset
from shardwise.stats.manifest import KEY

T = TypeVar("T")


def without_statistics(dataset: Dataset) -> Dataset:
    """A group of statistics that is itself the source stays."""
    found = [path for path, attributes in dataset.groups.items() if path and KEY in attributes]
    if not found:
        return dataset
    warnings.warn(
        "Statistics belong to one layout, so a conversion leaves out those in "
        f"{', '.join(found)}. Build them for the new arrays with `shardwise stats build`.",
        stacklevel=3,
    )
    folders = tuple(f"{path}/" for path in found)

    def outside(nodes: dict[str, T]) -> dict[str, T]:
        return {path: node for path, node in nodes.items() if not f"{path}/".startswith(folders)}

    return replace(
        dataset,
        arrays=outside(dataset.arrays),
        groups=outside(dataset.groups),
        files=outside(dataset.files),
    )
