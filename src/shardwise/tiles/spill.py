"""Things that wait to be written: in memory up to a limit, and past it in a temporary file."""

import math
import os
import pickle
import tempfile
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import StoreError
from shardwise.format.geometry import Shape

# What the Python objects around an item take.
_ITEM_BYTES = 1000
# Arrays that are kept for the next `pinned`, since the system zeroes every fresh page.
_SPARES = 4


@dataclass(slots=True)
class _Held:
    items: list[Any] = field(default_factory=list)
    nbytes: int = 0


class Stash:
    """Lists of items by key, for any thread. An item goes to disk at most once."""

    def __init__(self, limit: int) -> None:
        self._limit, self._nbytes = limit, 0
        self._held: OrderedDict[Hashable, _Held] = OrderedDict()
        self._spilled: dict[Hashable, list[tuple[int, int]]] = {}
        self._file: IO[bytes] | None = None
        # The file is made of slots whose sizes are powers of two, so that freed ones fit again.
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0
        self._pinned: dict[Hashable, NDArray[Any]] = {}
        self._spares: deque[NDArray[Any]] = deque(maxlen=_SPARES)
        self._lock = threading.Lock()

    @property
    def half_full(self) -> bool:
        return 2 * self._nbytes > self._limit

    def append(self, key: Hashable, item: Any, nbytes: int) -> None:
        with self._lock:
            held = self._held.setdefault(key, _Held())
            held.items.append(item)
            held.nbytes += nbytes + _ITEM_BYTES
            self._nbytes += nbytes + _ITEM_BYTES
            while self._nbytes > self._limit:
                self._spill(next(iter(self._held)))

    def pinned(self, key: Hashable, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """An array that counts until `unpin` and cannot spill, if half the room stays free."""
        nbytes = math.prod(shape) * dtype.itemsize + _ITEM_BYTES
        with self._lock:
            if 2 * (self._nbytes + nbytes) > self._limit:
                return None
            self._nbytes += nbytes
            spare = self._spares.pop() if self._spares else None
            fits = spare is not None and (spare.shape, spare.dtype) == (shape, dtype)
            self._pinned[key] = spare if spare is not None and fits else np.empty(shape, dtype)
            return self._pinned[key]

    def unpin(self, key: Hashable) -> None:
        """The array may be handed out again."""
        with self._lock:
            if (array := self._pinned.pop(key, None)) is not None:
                self._nbytes -= array.nbytes + _ITEM_BYTES
                self._spares.append(array)

    def items(self, key: Hashable) -> list[Any]:
        """In the order of their arrival."""
        with self._lock:
            earlier = [item for span in self._spilled.get(key, ()) for item in self._load(*span)]
            return earlier + self._held.get(key, _Held()).items

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._nbytes -= self._held.pop(key, _Held()).nbytes
            for start, length in self._spilled.pop(key, ()):
                self._free[_slot_bytes(length)].append(start)

    def close(self) -> None:
        self._held.clear()
        self._spares.clear()
        if self._file:
            self._file.close()

    def _spill(self, key: Hashable) -> None:
        data = pickle.dumps(self._held[key].items, pickle.HIGHEST_PROTOCOL)
        if free := self._free[size := _slot_bytes(len(data))]:
            start = free.pop()
        else:
            start, self._end = self._end, self._end + size
        try:
            # The file has no name, so not even a killed process leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            done = 0
            while done < len(data):
                done += os.pwrite(self._file.fileno(), memoryview(data)[done:], start + done)
        except OSError as error:
            raise StoreError(
                error.errno,
                f"Cannot set tiles aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Allow more memory, or set TMPDIR to a folder with more room.",
            ) from error
        self._spilled.setdefault(key, []).append((start, len(data)))
        self._nbytes -= self._held.pop(key).nbytes

    def _load(self, start: int, length: int) -> Any:
        assert self._file
        return pickle.loads(os.pread(self._file.fileno(), length, start))


def _slot_bytes(length: int) -> int:
    return 1 << (length - 1).bit_length()
