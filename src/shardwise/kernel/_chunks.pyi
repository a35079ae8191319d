from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

from shardwise.format.codecs import Pipeline
from shardwise.format.geometry import Geometry
from shardwise.format.pieces import Loop

FILE_GAP: int
FILE_LIMIT: int

class DamagedChunk(Exception):
    key: int
    reason: str
    def __init__(self, key: int, reason: str) -> None: ...

def set_threads(threads: int) -> None: ...
def crc32c(data: Buffer) -> int: ...
def new_result(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`, but it reuses the memory of the last large result that was freed."""

@final
class Grid:
    """How an array is cut into chunks and how those are coded. It makes plans."""

    def __init__(
        self,
        geometry: Geometry,
        pipeline: Pipeline,
        dtype: np.dtype[Any],
        fill: bytes,
        foreign: bool = False,
    ) -> None:
        """With `foreign` the caller decodes, so plans ask for whole stored chunks."""

    def plan_key(self, key: object, array: NDArray[Any] | None = None) -> Plan | None:
        """Plan an index of integers and step-1 slices, into `array` or a new one.

        Returns None for any other index, valid or not, and for a very large box.
        """

    def plan_boxes(
        self,
        starts: NDArray[np.int64],
        stops: NDArray[np.int64],
        places: NDArray[np.int64],
        array: NDArray[Any],
    ) -> Plan:
        """Plan boxes whose corners lie at `places` in `array`, which may have leading axes."""

    def plan_table(
        self, rows: NDArray[np.int64], loops: Sequence[Loop], array: NDArray[Any]
    ) -> Plan:
        """Adopt a table from `shardwise.format.pieces`."""

@final
class Plan:
    """The chunks that a request touches, numbered shard by shard, and their cells in `array`.

    Threads may work on different ranges `first` to `last` of those chunks at once.
    """

    @property
    def array(self) -> NDArray[Any]: ...
    @property
    def shards(self) -> list[tuple[int, int, int]]:
        """Each shard's number, `first` and `last`."""

    def keys(self, first: int, last: int) -> NDArray[np.int64]: ...
    def cells(self, first: int, last: int) -> int: ...
    def locate(
        self, first: int, last: int, index: NDArray[np.int64] | None, fd: int = -1, base: int = 0
    ) -> None:
        """Look chunks up in their shard's index, which is None if there is no shard.

        The shard starts at byte `base` of the file `fd`. Without a file, `supply` follows.
        """

    def requests(
        self, first: int, last: int, gap: int, limit: int
    ) -> list[tuple[int, int, int, int]]:
        """Renumber one shard's chunks in stored order, and merge them into requests.

        Each is (first, last, start, stop); absent chunks have no bytes.
        """

    def supply(self, first: int, last: int, data: Buffer, start: int = 0) -> None:
        """Hand over the bytes from `start` on, which are held until `release`."""

    def release(self, first: int, last: int) -> None: ...
    def stored(self, number: int) -> bytes | None: ...
    def read(self, first: int, last: int) -> None: ...
    def encode(self, first: int, last: int) -> tuple[NDArray[np.int64], list[memoryview]]:
        """Each new chunk's length (0 if it is all fill value), and all their bytes in order."""
