"""Places for files from their names, by a pattern such as "*_{well}_Z{z}C{c}.tif"."""

import calendar
import itertools
import math
import operator
import re
import string
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import parse
from natsort import natsorted, ns

from shardwise.errors import ArgumentError, NotFoundError
from shardwise.ome.calibration import Channel
from shardwise.ome.new_plate import WellPlace
from shardwise.sources.planes.places import STACK_AXES, FilePlaces, Label, Site, Slot
from shardwise.text import first_of

_NUMBER = r"\d+(?:\.\d+)?"
# Such as 2024-05-31, 2024-05-31T0930 or 2024-05-31_09-30-00.
DASHED_DATE = re.compile(
    r"(?:19|20)\d\d-(?:0[1-9]|1[0-2])-[0-3]\d"
    r"(?:T\d{4}(?:\d\d)?|[T_ ]\d\d(?:[-:]\d\d){1,2})?(?!\d)"
)
_PARTS = {
    "well": r"[A-Za-z]{1,2}[-_ ]*\d{1,3}",
    "row": r"[A-Za-z]{1,2}|\d{1,3}",
    "column": r"\d{1,3}",
    "field": r"[^/]+?",
    "t": f"{DASHED_DATE.pattern}|{_NUMBER}",
    "c": r"[^/]+?",
    "z": _NUMBER,
}
# A star never ends within a number, or "*{z}" would leave z only the last digit.
_WILDCARDS = {
    "star": r"[^/]*(?!(?<=\d)\d)",
    "mark": "[^/]",
    "signed": f"[-+]?{_NUMBER}",
    "word_end": "(?!(?<=[A-Za-z])[A-Za-z])",
    "suffix": r"(?:\.[A-Za-z][A-Za-z0-9]*)*",
}
_MAX_STARS = 8  # The time that a name takes to fail grows with the power of their number.


class Pattern:
    def __init__(self, text: Any) -> None:
        self.text = text
        try:
            pieces = list(string.Formatter().parse(text.strip().removeprefix("./")))
        except (ValueError, AttributeError, TypeError) as error:
            raise self._refused("expected text such as '*_{well}_Z{z}C{c}.tif'") from error
        self.parts = {name.lower() for _, name, _, _ in pieces if name is not None}
        if not self.parts or self.parts - _PARTS.keys():
            known = ", ".join(f"{{{name}}}" for name in _PARTS)
            raise self._refused(f"its parts must be some of {known}, with * for anything else")
        if self.parts & {"well", "row", "column"} not in ({"well"}, {"row", "column"}, set()):
            raise self._refused("it needs either {well}, or both {row} and {column}")
        if text.count("*") > _MAX_STARS:
            raise self._refused(f"the limit is {_MAX_STARS} stars")
        self.depth = text.strip().removeprefix("./").count("/") + 1
        form = "".join(_literal(before) + _field(name) for before, name, _, _ in pieces)
        # Or "{c}*" would take one letter of "DAPI", and a last "{c}" the name's ".tif".
        form = form.replace(
            f"{_field('c')}{{:any_star}}", f"{_field('c')}{{:any_word_end}}{{:any_star}}"
        )
        # Right after a wildcard or another part, a dash is more likely to part the two.
        form = re.sub(r"(?<!\})\{z:any_z\}", "{z:any_signed}", form)
        form += "{:any_suffix}" * bool(pieces[-1][1])
        types = {name: _kept_as_text(regex) for name, regex in (_PARTS | _WILDCARDS).items()}
        self._parser = parse.compile(form, {f"any_{name}": kind for name, kind in types.items()})

    def match(self, path: str) -> Any:
        """Against the last parts of a path. None, or the result with its `named` and `spans`."""
        return self._parser.parse("/".join(path.rsplit("/", self.depth)[-self.depth :]))

    def _refused(self, why: str) -> ArgumentError:
        return ArgumentError(f"pattern is {self.text!r}; {why}.")


def _literal(text: str) -> str:
    escaped = text.replace("{", "{{").replace("}", "}}")
    return re.sub(r"\*+", "{:any_star}", escaped).replace("?", "{:any_mark}")


def _field(name: str | None) -> str:
    return f"{{{name.lower()}:any_{name.lower()}}}" if name else ""


def _kept_as_text(regex: str) -> Callable[[str], str]:
    kind: Callable[[str], str] = parse.with_pattern(f"(?:{regex})")(lambda text: text)
    return kind


def place_by_pattern(
    pattern: Pattern, paths: Sequence[str], folder: Path, order: Sequence[str] | None
) -> FilePlaces:
    """Of the paths that match. If `order` has the names that {c} takes, it orders the channels."""
    placed = FilePlaces(str(folder), folder.name, "", pattern.parts)
    names: dict[Label, str | None] = {}
    for path in paths:
        if found := pattern.match(path):
            parts = found.named
            channel = _plain(parts.get("c", ""))
            names.setdefault(channel, parts.get("c"))
            slot = Slot(_time(parts.get("t", "0")), channel, float(parts.get("z", 0)))
            field = _plain(parts["field"]) if "field" in parts else None
            placed.add(Site(_well(parts), field), slot, path)
    if not placed.files:
        example = f", such as {Path(paths[0]).name}" if paths else ""
        raise NotFoundError(f"The pattern {pattern.text!r} matches no file in {folder}{example}.")
    if all(
        math.copysign(1, cast(float, s.z)) < 0 for slots in placed.files.values() for s in slots
    ):
        warnings.warn(
            f"With the pattern {pattern.text!r}, every z is negative, so the highest number comes "
            "first. If the dash is no minus sign, write it in the pattern.",
            stacklevel=2,
        )
    channels = natsorted(names, alg=ns.IGNORECASE)
    wanted = [_plain(name.lower()) for name in order or ()]
    if set(wanted) == {str(name).lower() for name in names}:
        channels.sort(key=lambda channel: wanted.index(str(channel).lower()))
    placed.channels = {channel: Channel(names[channel]) for channel in channels}
    labels = placed.labels(list(placed.files))
    placed.axes = "".join(a for a, n in zip(STACK_AXES, labels, strict=True) if len(n) > 1)
    _Completeness(pattern, placed, labels).check()
    return placed


def _time(text: str) -> float:
    """A number, or the seconds of a date."""
    if not DASHED_DATE.fullmatch(text):
        return float(text)
    fields = re.findall(r"^\d{4}|\d\d", text)
    return calendar.timegm((*map(int, fields), 0, 0, 0))


def _spelled_like(text: str, label: Any) -> str:
    """What a name has in the place of `text`, for another label."""
    if not isinstance(label, str) and DASHED_DATE.fullmatch(text):
        digits = iter(time.strftime("%Y%m%d%H%M%S", time.gmtime(label)))
        return re.sub(r"\d", lambda _: next(digits), text)
    new = label if isinstance(label, str) else f"{label:.15g}"
    return new.zfill(len(text.lstrip("-+")) if new.isdecimal() else 0)


def _plain(text: str) -> str:
    """So that "01" and "1" are the same."""
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _well(parts: dict[str, str]) -> WellPlace | None:
    if "well" in parts:
        return WellPlace.named(*re.findall(r"[A-Za-z]+|\d+", parts["well"]))
    return WellPlace.named(parts["row"], parts["column"]) if "row" in parts else None


class _Completeness:
    """Only the names tell what was acquired, so a file that the others imply must be there."""

    def __init__(self, pattern: Pattern, files: FilePlaces, labels: list[list[Label]]) -> None:
        self._pattern, self._places, self._labels = pattern, files, labels

    def check(self) -> None:
        files, doubts = self._places.files, []
        for site in files:
            own = self._places.labels([site])
            # A field may end sooner than others in time or depth, and may lack a whole channel.
            implied = [
                mine if axis == "c" else every[: every.index(mine[-1]) + 1]
                for axis, mine, every in zip(STACK_AXES, own, self._labels, strict=True)
            ]
            if (lost := self._first_absent(site, implied)) is not None:
                raise NotFoundError(
                    f"A plane is missing: there is no file like {self._name(site, lost)}, which "
                    "the other names imply. Restore it, or pick complete series with a glob."
                )
            if own != self._labels and (lost := self._first_absent(site, self._labels)):
                doubts.append(self._name(site, lost))
        doubts += self._skipped_numbers() + self._absent_fields()
        if doubts:
            warnings.warn(
                f"Planes may be missing: there is no file like {first_of(doubts)}.", stacklevel=2
            )

    def _first_absent(self, site: Site, labels: list[list[Label]]) -> Slot | None:
        slots = itertools.starmap(Slot, itertools.product(*labels))
        return next((slot for slot in slots if slot not in self._places.files[site]), None)

    def _skipped_numbers(self) -> list[str]:
        site, slots = next(iter(self._places.files.items()))
        first, skipped = next(iter(slots)), []
        for axis in "tz":
            numbers: list[Any] = self._labels[STACK_AXES.index(axis)]
            step = min((b - a for a, b in itertools.pairwise(numbers)), default=0)
            gaps = [a + step for a, b in itertools.pairwise(numbers) if b - a > 1.5 * step]
            skipped += [self._name(site, first._replace(**{axis: gap})) for gap in gaps[:1]]
        return skipped

    def _absent_fields(self) -> list[str]:
        files = self._places.files
        fields, wells = {site.field for site in files}, {site.well: site for site in files}
        return [
            self._name(site, next(iter(files[site])), field)
            for well, site in wells.items()
            for field in natsorted(fields)
            if Site(well, field) not in files
        ]

    def _name(self, site: Site, slot: Slot, field: str | None = None) -> str:
        """The path of the field's most similar file, with the parts changed that differ."""
        files = self._places.files[site]
        nearest = max(files, key=lambda other: sum(map(operator.eq, other, slot)))
        changes = {
            a: new for a, new, old in zip(STACK_AXES, slot, nearest, strict=True) if new != old
        }
        changes |= {"field": field} if field else {}
        found, path = self._pattern.match(files[nearest]), files[nearest]
        start = len(path) - len("/".join(path.split("/")[-self._pattern.depth :]))
        for part in sorted(changes, key=found.spans.get, reverse=True):
            begin, end = (start + offset for offset in found.spans[part])
            path = path[:begin] + _spelled_like(path[begin:end], changes[part]) + path[end:]
        return path
