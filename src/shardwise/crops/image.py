"""One image that crops are cut from, with the arrays that are cropped alike."""

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.engine.crops import Pad, read_crops
from shardwise.errors import ArgumentError
from shardwise.format import ome
from shardwise.format.axes import Axis, Names, PerAxis, axis_number, per_axis
from shardwise.format.geometry import Box, Shape, box_shape, ceil_div, whole_box
from shardwise.format.selection import Indices


@dataclass(frozen=True)
class Member:
    """One array of an image and its labels. Origins and lengths are given on the image's axes."""

    array: Array
    follows: tuple[int | None, ...]  # The image's axis for each of its own, or None to pass whole.

    def origins(self, origins: Indices) -> Indices:
        own = np.zeros((len(origins), self.array.ndim), np.int64)
        for axis, leader in enumerate(self.follows):
            if leader is not None:
                own[:, axis] = origins[:, leader]
        return own

    def shape(self, lengths: Shape) -> Shape:
        axes = zip(self.follows, self.array.shape, strict=True)
        return tuple(whole if leader is None else lengths[leader] for leader, whole in axes)

    def box(self, box: Box) -> Box:
        axes = zip(self.follows, self.array.shape, strict=True)
        return tuple(slice(0, whole) if leader is None else box[leader] for leader, whole in axes)


class CropSource:
    """Crops come from the `window`, as if it were the whole image.

    A crop's *offset* counts from the first allowed origin, and so is less than `room`.
    """

    def __init__(
        self, arrays: Sequence[Array], names: Names, crop: PerAxis, pad: Pad | None
    ) -> None:
        image, *partners = arrays
        self.names, self._pad, self.location = names, pad, str(stored_of(image).store)
        given = per_axis(crop, image.ndim, names, "shape")
        self.crop = tuple(n or whole for n, whole in zip(given, image.shape, strict=True))
        axes = zip(given, image.shape, names or [None] * image.ndim, strict=True)
        # Padding would shift channels into each other's places.
        self._padded = [
            bool(pad and n and not (n == whole and _is_channel(name))) for n, whole, name in axes
        ]
        self._look_at(whole_box(image.shape))
        if 0 in self.crop or any(n < 1 for n in self.room):
            raise ArgumentError(
                f"A crop of shape {self.crop} does not fit {self.location}, which has shape "
                f"{image.shape}. With pad, an image may be smaller than a crop."
            )
        cropped = {a: n for a, n in enumerate(image.shape) if self.room[a] > 1 or self._padded[a]}
        self.members = [Member(image, tuple(range(image.ndim)))]
        self.members += [Member(p, _match_axes(p, image, cropped)) for p in partners]

    def _look_at(self, window: Box) -> None:
        self.window = window
        axes = list(zip(box_shape(window), self.crop, self._padded, strict=True))
        self.room = tuple(whole if padded else whole - n + 1 for whole, n, padded in axes)
        self.overhang = np.array([n // 2 * padded for _, n, padded in axes], np.int64)
        self.first_origin = np.array([part.start for part in window], np.int64) - self.overhang

    def cut(self, axis: Axis, share: float) -> tuple[Self, Self]:
        """Two sides, of which the second has this share of the axis."""
        number = axis_number(axis, len(self.crop), self.names)
        whole = self.window[number]
        seam = whole.stop - round(share * (whole.stop - whole.start))
        sides = copy.copy(self), copy.copy(self)
        parts = slice(whole.start, seam), slice(seam, whole.stop)
        for side, part in zip(sides, parts, strict=True):
            side._look_at((*self.window[:number], part, *self.window[number + 1 :]))
            if side.room[number] < 1:
                raise ArgumentError(
                    f"The split leaves {self.location} with {part.start}:{part.stop} of axis "
                    f"{axis!r} on one side, where a crop of shape {self.crop} does not fit."
                )
        if shared := next((m for m in self.members if number not in m.follows), None):
            raise ArgumentError(
                f"{stored_of(shared.array).store} lacks the axis {axis!r} of {self.location}, so "
                "both sides of the split would share it. Choose another axis."
            )
        return sides

    def read(
        self, member: Member, offsets: Indices, lengths: Shape, out: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        corners, stored = member.origins(offsets - self.overhang), stored_of(member.array)
        shape, window = member.shape(lengths), member.box(self.window)
        return read_crops(stored, corners, shape, out, self._pad, window)

    @property
    def kinds(self) -> list[tuple[Shape, np.dtype[Any]]]:
        return [(member.shape(self.crop), member.array.dtype) for member in self.members]

    @property
    def cell(self) -> Shape:
        """How far apart the origins of crops from one region may lie.

        Whole chunks, so that a region needs few more chunks than one crop; at least half a crop,
        so that the crops differ; and at most two, so that the region stays small.
        """
        axes = zip(self.crop, self.members[0].array.chunks, self.room, strict=True)
        return tuple(min(c * ceil_div(n, 2 * c), 2 * n, room) for n, c, room in axes)

    @property
    def region(self) -> Shape:
        return tuple(n + cell - 1 for n, cell in zip(self.crop, self.cell, strict=True))


def _is_channel(name: str | None) -> bool:
    return ome.new_axis(name or "").get("type") == "channel"


def _match_axes(partner: Array, image: Array, cropped: dict[int, int]) -> tuple[int | None, ...]:
    """The cropped axis of the image that each of the partner's follows, if any."""
    own, theirs = partner.dimension_names, image.dimension_names
    if own and theirs and all(own) and all(theirs):
        places = {str(name).casefold(): axis for axis, name in enumerate(theirs)}
        leaders = [
            theirs.index(name) if name in theirs else places.get(str(name).casefold())
            for name in own
        ]
    else:
        leaders = _match_from_last(partner.shape, image.shape, cropped)
    # An axis that matches none, yet is as long as a cropped one, may be that one by another name.
    unfollowed = {n for axis, n in cropped.items() if axis not in leaders}
    if all(leader is None for leader in leaders) or any(
        n in unfollowed if leader is None else n != cropped.get(leader, n)
        for leader, n in zip(leaders, partner.shape, strict=True)
    ):
        raise ArgumentError(
            f"{stored_of(partner).store} of shape {partner.shape} and axes {own} cannot be "
            f"cropped like {stored_of(image).store} of shape {image.shape} and axes {theirs}. "
            "Axes that are cropped alike need the same length, and the same name if they have one."
        )
    return tuple(leader if leader in cropped else None for leader in leaders)


def _match_from_last(own: Shape, theirs: Shape, cropped: Container[int]) -> list[int | None]:
    """Where lengths differ, the array with more axes skips one: that is where its channels are."""
    leaders: list[int | None] = [None] * len(own)
    axis, leader = len(own) - 1, len(theirs) - 1
    while axis >= 0 and leader >= 0:
        differ = own[axis] != theirs[leader]
        if differ and axis > leader:
            axis -= 1
        elif differ and leader > axis and leader not in cropped:
            leader -= 1
        else:
            leaders[axis] = leader
            axis, leader = axis - 1, leader - 1
    return leaders
