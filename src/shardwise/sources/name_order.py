"""Signs in the names of files that their natural order may not be the stack that is meant."""

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path


def warn_of_gap(paths: Sequence[Path]) -> None:
    """A lost plane would shift all later ones. Dates skip too, but by more, and are left alone."""
    counters = _counters(paths)
    steps = [b - a for a, b in itertools.pairwise(counters[0])] if len(counters) == 1 else []
    if 1 in steps and (gaps := [n for n, step in enumerate(steps) if 1 < step < 70]):
        before, after = paths[gaps[0]].name, paths[gaps[0] + 1].name
        warnings.warn(f"A file may be missing between {before} and {after}.", stacklevel=2)


def warn_of_several_series(paths: Sequence[Path]) -> None:
    """Channels or positions that share a folder would pass for more planes."""
    words = {re.sub("[0-9]+", "", path.stem).lower() for path in paths}
    if len(_counters(paths)) > 1 or 1 < len(words) < len(paths):
        warnings.warn(
            f"The names from {paths[0].name} to {paths[-1].name} differ in more than one number "
            "or word, and all become one axis, in natural order. To pick one channel or position, "
            "use a glob.",
            stacklevel=2,
        )


def _counters(paths: Sequence[Path]) -> list[tuple[int, ...]]:
    """For each number in the names that varies, its values."""
    numbers = [[int(n) for n in re.findall(r"[0-9]{1,18}", path.stem)] for path in paths]
    return [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
