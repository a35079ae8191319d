"""Several crops from each decoded region, mixed with those of other regions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.crops.pool import Pool
from shardwise.format.selection import Indices
from shardwise.threads import run_all

# A buffer mixes about this many regions, if they fit in that many bytes.
_REGIONS = 64
_BUFFER_BYTES = 128 << 20


def batches_per_buffer(pool: Pool, batch_size: int, reuse: int) -> int:
    """A buffer has at least a region for each crop of a batch."""
    region_nbytes = max(
        sum(math.prod(m.shape(source.region)) * m.array.dtype.itemsize for m in source.members)
        for source in pool.sources
    )
    return reuse * max(1, min(_REGIONS, _BUFFER_BYTES // region_nbytes) // batch_size)


class ShuffleBuffer:
    """Decoded regions, and `count` crops within them in a random order.

    A grid cuts the possible origins into cells. A cell is chosen as often as it has origins, and
    then origins within it evenly, so each crop on its own is as uniform as without reuse.
    """

    def __init__(self, pool: Pool, rng: np.random.Generator, count: int, reuse: int) -> None:
        self._pool = pool
        picks, drawn = pool.draw(rng, -(-count // reuse))
        sources = [pool.sources[number] for number in picks]
        cells, room = np.array([s.cell for s in sources]), np.array([s.room for s in sources])
        lows = drawn // cells * cells
        self._region_of = rng.permutation(count) // reuse
        self.picks = picks[self._region_of]
        self.offsets = rng.integers(
            lows[self._region_of], np.minimum(lows + cells, room)[self._region_of]
        )
        self._corners = np.minimum(lows, room - cells)  # The last region shifts inward.
        self._regions: dict[int, list[NDArray[Any]]] = {}
        run_all(lambda n: self._read(n, picks), np.unique(picks).tolist(), pool.concurrency)

    def cut(self, crops: slice) -> list[NDArray[Any]]:
        """A stack of these crops for each member."""
        regions = self._region_of[crops]
        inner = self.offsets[crops] - self._corners[regions]
        stacks = self._pool.empty_stacks(len(regions))
        for row, (region, pick) in enumerate(zip(regions, self.picks[crops], strict=True)):
            members = self._pool.sources[pick].members
            for member, cells, stack in zip(members, self._regions[region], stacks, strict=True):
                [corner] = member.origins(inner[row : row + 1]).tolist()
                box = (slice(at, at + n) for at, n in zip(corner, stack.shape[1:], strict=True))
                stack[row] = cells[*box]
        return stacks

    def _read(self, number: int, picks: Indices) -> None:
        source, regions = self._pool.sources[number], np.flatnonzero(picks == number)
        stacks = [source.read(m, self._corners[regions], source.region) for m in source.members]
        for row, region in enumerate(regions.tolist()):
            self._regions[region] = [stack[row] for stack in stacks]
