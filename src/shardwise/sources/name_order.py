"""Signs in the names of files that their natural order may not be the stack that is meant."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from shardwise.sources.planes.pattern import DASHED_DATE

# C01 and F01 are a channel and a field more often than wells.
_WELL = re.compile(r"(?<![A-Za-z0-9])[ABDEGH][0-9]{2}(?![A-Za-z0-9])")
_TOKEN = re.compile(
    rf"{_WELL.pattern}|{DASHED_DATE.pattern}|(?!.{DASHED_DATE.pattern})[-+]?[0-9]+|[A-Za-z]+|."
)
# Opera Phenix and Operetta name their files so.
_HARMONY = re.compile(r"r\d+c\d+f\d+p\d+-ch\d+sk\d+fk1fl1")
_DECIMAL = re.compile(r"([0-9]+\.[0-9]+)")
_SIGNED = re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?)")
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
    by_signs = _mixed_signs(names)
    pattern = by_signs or by_decimals or _guessed_pattern(names, axis)
    words = {re.sub("[0-9]+", "", path.stem).lower() for path in paths}
    if by_signs:
        found = "have signs, which their order ignores"
    elif len(_counters(paths)) > 1 or 1 < len(words) < len(paths):
        found = "differ in more than one number or word"
    elif by_decimals:
        found = "have decimals that sort in another order"
    elif axis != "t" and len({m and m[0] for m in map(_DATE.search, names)} - {None}) == len(names):
        found, pattern = "differ in their dates", pattern.replace(f"{{{axis}}}", "{t}")
    elif re.findall(r"\{(\w+)\}", pattern) not in ([], [axis]):
        found = f"do not seem to count {axis}"
    else:
        return
    warnings.warn(
        f"The names from {paths[0].name} to {paths[-1].name} {found}, yet all become the one axis "
        f"{axis}, in natural order. To say what they mean, give a pattern such as {pattern!r}.",
        stacklevel=2,
    )


def _misordered_decimals(names: list[str], axis: str) -> str | None:
    """A pattern for names that differ in one decimal: natural order has 0.5 before 0.25."""
    numbers, pattern = _only_number(names, _DECIMAL, axis)
    is_counter = len(set(numbers)) < len(numbers)  # As from scan1.1 to scan1.10.
    return None if is_counter or numbers == sorted(numbers) else pattern


def _mixed_signs(names: list[str]) -> str | None:
    """A pattern for names that differ in one number, which is below zero only in some."""
    numbers, pattern = _only_number(names, _SIGNED, "z")
    is_mixed = len({math.copysign(1, number) for number in numbers}) > 1
    return pattern if is_mixed else None


def _only_number(names: list[str], number: re.Pattern[str], part: str) -> tuple[list[float], str]:
    """If the names differ in just one number: its values, and a pattern with `part` for it."""
    rows = [number.split(name) for name in names]
    if len(set(map(len, rows))) > 1:
        return [], ""
    varying = [n for n, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
    if len(varying) != 1 or not (at := varying[0]) % 2:
        return [], ""
    pattern = "".join([*rows[0][:at], f"{{{part}}}", *rows[0][at + 1 :]])
    return [float(row[at]) for row in rows], pattern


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
        signs = {text[0] if text[0] in "-+" and text[1:] else "" for text in column}
        if signs in ({"-"}, {"+"}):  # The same sign before every number only sets it apart.
            pattern, token = pattern + token[0], token[1:]
        if not varies:
            pattern += token
        elif all(map(DASHED_DATE.fullmatch, column)):
            pattern += "{date}"
        elif len(signs) > 1:
            pattern += "{z}"
        elif all(map(_WELL.fullmatch, column)):
            pattern += "{well}"
        elif word == "s" and "{well}" in pattern:  # A site in a well, and elsewhere a slice.
            pattern += "{field}"
        elif token[0].isdecimal():
            pattern += f"{{{_PARTS_BY_WORD.get(word, '')}}}"
        else:
            pattern += "{c}"
        word = token.lower() if token.isalpha() else word if token in "_- ." else ""
    if "{t}" not in pattern:
        pattern = pattern.replace("{date}", "{t}", 1)
    pattern = pattern.replace("{date}", "*")
    # Numbers without a telling word take the parts that are left, the last one first.
    for part in dict.fromkeys([axis, "t", "field", "c"]):
        if f"{{{part}}}" not in pattern:
            pattern = f"{{{part}}}".join(pattern.rsplit("{}", 1))
    return pattern.replace("{}", "*") + suffix


def _counters(paths: Sequence[Path]) -> list[tuple[int, ...]]:
    """For each number in the names that varies, its values."""
    stems = (DASHED_DATE.sub(lambda date: re.sub(r"\D", "", date[0]), p.stem) for p in paths)
    numbers = [[int(n) for n in re.findall(r"[0-9]{1,18}", stem)] for stem in stems]
    return [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
