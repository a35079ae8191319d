"""What changes when the values of a source do, so that a job resumes only on the same ones."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.jobs.source import Source

_PIECE_CELLS = 1 << 18


def of_files(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Their names, sizes and times."""
    digest = xxhash.xxh3_128()
    for path in sorted(os.fspath(path) for path in paths):
        found = os.stat(path)
        digest.update(repr((os.path.basename(path), found.st_size, found.st_mtime_ns)).encode())
    return digest.hexdigest()


def of_values(values: NDArray[Any]) -> str:
    """Of an array in memory, which is hashed far sooner than it is compressed."""
    digest = xxhash.xxh3_128()
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for piece in np.nditer(values, flags, order="C", buffersize=_PIECE_CELLS):
        digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.hexdigest()


def of_stored(array: StoredArray) -> object:
    return Source.of_array(array).fingerprint
