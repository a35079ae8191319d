from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

from shardwise.format.codecs import Pipeline
from shardwise.format.geometry import Geometry
from shardwise.format.pieces import Loop
from shardwise.format.shard_index import Index, IndexFormat
from shardwise.kernel._files import Latency

# The unwanted bytes that are read to spare a request, and the size up to which requests grow.
FILE_MERGING: tuple[int, int]
SERVER_MERGING: tuple[int, int]
LEAST_CACHE_BYTES: int

class DamagedChunk(Exception):
    key: int
    reason: str
    def __init__(self, key: int, reason: str) -> None: ...

class UnreadShard(Exception):
    """`cause` is a ValueError if the shard as a whole is damaged."""

    number: int
    cause: OSError | ValueError
    def __init__(self, number: int, cause: OSError | ValueError) -> None: ...

def build_index(
    count: int, written: Iterable[tuple[NDArray[np.int64], NDArray[np.int64]]], start: int
) -> NDArray[np.int64]:
    """The index of `count` slots, from the slots and lengths of chunks that follow `start`."""

def set_threads(threads: int) -> None: ...
def shareable_ns() -> int:
    """In a pool of one thread: this caller's time in work that more threads would share."""

def set_cache_bytes(nbytes: int) -> None: ...
def decode_index(layout: IndexFormat | None, data: Buffer, shard_size: int) -> Index:
    """Raises ValueError unless every entry lies within the shard's chunk bytes."""

def stat_files(root: str, keys: list[str], waits: bool) -> NDArray[np.int64]:
    """A row for each: whether it is a folder, its size, time and inode. All -1 if `stat` fails."""

def crc32c(data: Buffer) -> int: ...
def new_result(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`, but it reuses the memory of the last large result that was freed."""

@final
class ShardFiles:
    """Where an array's shards lie in the folder `root`. Their cached indexes go with this."""

    def __new__(
        cls,
        root: str,
        prefix: str,
        separator: str,
        grid: Sequence[int],
        layout: IndexFormat | None,
        latency: Latency,
        on_server: bool,
    ) -> Self:
        """A shard's key is `prefix`, then its coordinates in `grid` with `separator` between."""

    def forget(self, number: int) -> None: ...

@final
class Grid:
    """How an array is cut into chunks and how those are coded. It makes plans."""

    def __new__(
        cls,
        geometry: Geometry,
        pipeline: Pipeline,
        dtype: np.dtype[Any],
        fill: bytes,
        foreign: bool = False,
    ) -> Self:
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

    def sort_points(
        self, axes: Sequence[int], coords: Sequence[NDArray[np.int64]], places: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Three rows: the points' keys, offsets in their chunks, and `places`.

        They are sorted by the first two, and equal points keep their order.
        """

    def plan_chunks(self, keys: NDArray[np.int64]) -> Plan:
        """Plan whole chunks without an array: they are fetched, and not decoded."""

@final
class Plan:
    """The chunks that a request touches, numbered shard by shard, and their cells in `array`.

    Threads may work on different ranges `first` to `last` of those chunks at once. A range,
    box or piece that lies outside what it refers to is a ValueError.
    """

    @property
    def array(self) -> NDArray[Any]: ...
    @property
    def shards(self) -> list[tuple[int, int, int]]:
        """Each shard's number, `first` and `last`."""

    def keys(self, first: int, last: int) -> NDArray[np.int64]: ...
    def cells(self, first: int, last: int) -> int: ...
    def read_files(
        self,
        files: ShardFiles,
        entries: Sequence[tuple[int, int, int] | None] | None = None,
        only_indexes: bool = False,
    ) -> list[int]:
        """Open every shard, and read its chunks into `array`, or else for `stored`.

        In an archive, `entries` has each shard's descriptor, start and size. Returns the shards
        that were taken for absent, though a link, a file or a missing root may only hide them.
        """

    def write_files(
        self, files: ShardFiles, sync: bool, check: Callable[[], None]
    ) -> list[tuple[int, int, int]]:
        """Commit the small shards that `array` covers, as long as nothing is in the way.

        Returns the other `shards`, which are unchanged unless syncing their folder failed.
        `check` may raise to stop a thread that Ctrl-C does not reach.
        """

    def indexes(self) -> dict[int, tuple[Index, int]]:
        """Once after reading `only_indexes`: the index and size of each shard that exists."""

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
    def stored(self, first: int, last: int) -> tuple[NDArray[np.int64], bytes]:
        """Each chunk's length (-1 if it is absent), and all their undecoded bytes in order."""

    def compact(self, first: int, last: int) -> None:
        """Copy what was supplied for these chunks, and let go of the bytes between them."""

    def read(self, first: int, last: int) -> None: ...
    def encode(self, first: int, last: int) -> tuple[NDArray[np.int64], list[memoryview]]:
        """Each new chunk's length (0 if it is all fill value), and all their bytes in order."""
