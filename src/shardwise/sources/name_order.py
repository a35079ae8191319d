"""Signs in the names of files that their natural order may not be the stack that is meant."""

import itertools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

# C01 and F01 are a channel and a field more often than wells.
_WELL = re.compile(r"(?<![A-Za-z0-9])[ABDEGH][0-9]{2}(?![A-Za-z0-9])")
_TOKEN = re.compile(rf"{_WELL.pattern}|[0-9]+|[A-Za-z]+|.")
# Opera Phenix and Operetta name their files so.
_HARMONY = re.compile(r"r\d+c\d+f\d+p\d+-ch\d+sk\d+fk1fl1")
_DECIMAL = re.compile(r"([0-9]+\.[0-9]+)")
_DATE = re.compile(r"(?<![0-9])(19|20)[0-9]{2}([-_]?)(0[1-9]|1[0-2])\2[0-3][0-9](?![0-9])")
_PARTS_BY_WORD = {
    **dict.fromkeys(["t", "tp", "time", "timepoint"], "t"),
    **dict.fromkeys(["c", "ch", "chan", "channel", "w"], "c"),
    **dict.fromkeys(["f", "fov", "field", "pos", "position", "site", "tile", "xy"], "field"),
    "z": "z",
}


def warn_of_gap(paths: Sequence[Path]) -> None:
    """A lost plane would shift all later ones. Dates skip too, but by more, and are left alone."""
    counters = _counters(paths)
    steps = [b - a for a, b in itertools.pairwise(counters[0])] if len(counters) == 1 else []
    if 1 in steps and (gaps := [n for n, step in enumerate(steps) if 1 < step < 70]):
        before, after = paths[gaps[0]].name, paths[gaps[0] + 1].name
        warnings.warn(f"A file may be missing between {before} and {after}.", stacklevel=2)


def warn_of_other_axes(paths: Sequence[Path], axis: str) -> None:
    """Channels, times or positions that share a folder would pass for more steps along `axis`."""
    names = [path.name for path in paths]
    by_decimals = _misordered_decimals(names, axis)
    pattern = by_decimals or _guessed_pattern(names, axis)
    words = {re.sub("[0-9]+", "", path.stem).lower() for path in paths}
    if len(_counters(paths)) > 1 or 1 < len(words) < len(paths):
        found = "differ in more than one number or word"
    elif by_decimals:
        found = "have decimals that sort in another order"
    elif re.findall(r"\{(\w+)\}", pattern) not in ([], [axis]):
        found = f"do not seem to count {axis}"
    elif axis != "t" and len({m and m[0] for m in map(_DATE.search, names)} - {None}) == len(names):
        found, pattern = "differ in their dates", pattern.replace(f"{{{axis}}}", "{t}")
    else:
        return
    warnings.warn(
        f"The names from {paths[0].name} to {paths[-1].name} {found}, yet all become the one axis "
        f"{axis}, in natural order. To say what they mean, give a pattern such as {pattern!r}.",
        stacklevel=2,
    )


def _misordered_decimals(names: list[str], axis: str) -> str | None:
    """A pattern for names that differ in one decimal: natural order has 0.5 before 0.25."""
    rows = [_DECIMAL.split(name) for name in names]
    if len(set(map(len, rows))) > 1:
        return None
    varying = [n for n, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
    if len(varying) != 1 or not (at := varying[0]) % 2:
        return None
    numbers = [float(row[at]) for row in rows]
    pattern = "".join([*rows[0][:at], f"{{{axis}}}", *rows[0][at + 1 :]])
    is_counter = len(set(numbers)) < len(numbers)  # As from scan1.1 to scan1.10.
    return None if is_counter or numbers == sorted(numbers) else pattern


def _guessed_pattern(names: list[str], axis: str) -> str:
    """A word that varies is taken for a channel, and a number by the word before it."""
    stems = [name.rpartition(".")[0] or name for name in names]
    suffix = names[0].removeprefix(stems[0])
    if all(map(_HARMONY.fullmatch, stems)):
        return "r{row}c{column}f{field}p{z}-ch{c}sk{t}fk1fl1" + suffix
    rows = [_TOKEN.findall(stem) for stem in stems]
    if len(set(map(len, rows))) > 1:
        start = re.sub("[A-Za-z0-9]*$", "", os.path.commonprefix(stems))  # noqa: RUF071
        is_counted = len({re.sub("[0-9.]+", "", stem).lower() for stem in stems}) == 1
        return f"{start}{{{axis if is_counted else 'c'}}}{suffix}"
    pattern, word = "", ""
    for column in zip(*rows, strict=True):
        token, varies = column[0], len({token.lower() for token in column}) > 1
        if not varies:
            pattern += token
        elif all(map(_WELL.fullmatch, column)):
            pattern += "{well}"
        elif word == "s" and "{well}" in pattern:  # A site in a well, and elsewhere a slice.
            pattern += "{field}"
        elif token[0].isdecimal():
            pattern += f"{{{_PARTS_BY_WORD.get(word, '')}}}"
        else:
            pattern += "{c}"
        word = token.lower() if token.isalpha() else word if token in "_- ." else ""
    # Numbers without a telling word take the parts that are left, the last one first.
    for part in dict.fromkeys([axis, "t", "field", "c"]):
        if f"{{{part}}}" not in pattern:
            pattern = f"{{{part}}}".join(pattern.rsplit("{}", 1))
    return pattern.replace("{}", "*") + suffix


def _counters(paths: Sequence[Path]) -> list[tuple[int, ...]]:
    """For each number in the names that varies, its values."""
    numbers = [[int(n) for n in re.findall(r"[0-9]{1,18}", path.stem)] for path in paths]
    return [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
