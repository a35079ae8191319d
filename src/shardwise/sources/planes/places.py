"""Which file lies where, as a pattern or a microscope's own records tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.errors import ArgumentError
from shardwise.ome.calibration import Channel
from shardwise.ome.new_plate import WellPlace
from shardwise.ome.units import Quantity

STACK_AXES = "tcz"

Label = float | str | tuple[int, ...]  # What tells the files along one axis apart. They sort.


class Site(NamedTuple):
    """A field of view. Either part is None if the files are not told apart by it."""

    well: WellPlace | None
    field: str | None


class Slot(NamedTuple):
    """A file's place within its field."""

    t: Label = 0
    c: Label = 0
    z: Label = 0


@dataclass
class FilePlaces:
    where: str
    name: str
    axes: str  # Those of `STACK_AXES` that the images get from the places of the files.
    named: set[str]  # Those too that have one place only, and so take a scale without being axes.
    files: dict[Site, dict[Slot, str]] = field(default_factory=dict)  # Paths.
    channels: dict[Label, Channel] = field(default_factory=dict)  # In their order.
    # Without `positions`, the files themselves are asked for those and for the steps.
    steps: dict[str, Quantity] = field(default_factory=dict)
    positions: dict[Site, Mapping[str, Quantity]] = field(default_factory=dict)
    position_error: float = 0  # In micrometres: how far rounding may have moved one from another.
    # By "t" and "z": every step, where that is known. An image then skips none before its last.
    every: dict[str, range] = field(default_factory=dict)

    def add(self, site: Site, slot: Slot, path: str) -> None:
        if (other := self.files.setdefault(site, {}).setdefault(slot, path)) != path:
            raise ArgumentError(
                f"{other} and {path} get the same place: the same well, field, time, channel and "
                "plane. A pattern must name every part in which the files differ."
            )

    def paths(self) -> set[str]:
        return {path for slots in self.files.values() for path in slots.values()}

    def labels(self, sites: list[Site]) -> list[list[Label]]:
        """Along t, c and z, the labels of an image of these fields, in order."""
        slots = {slot for site in sites for slot in self.files[site]}
        times, channels, depths = map(set, zip(*slots, strict=True))
        own = [c for c in self.channels if c in channels]
        return [self._steps("t", sorted(times)), own, self._steps("z", sorted(depths))]

    def _steps(self, axis: str, found: list[Label]) -> list[Label]:
        steps: list[Label] = list(self.every.get(axis) or found)
        return steps[: steps.index(found[-1]) + 1]
