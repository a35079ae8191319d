"""One version of a stored shard."""

from dataclasses import dataclass

from shardwise.format.shard_index import Index
from shardwise.kernel import Plan
from shardwise.stores.base import Part, Version
from shardwise.stores.local.files import File, FileRange


@dataclass(frozen=True, slots=True)
class Shard:
    """Its bytes are in `file`, in `data`, or else still in the store."""

    index: Index
    size: int
    version: Version
    file: File | None = None
    data: memoryview | None = None

    def attach(self, plan: Plan, first: int, last: int) -> None:
        """Tell a plan where this shard holds its chunks `first` to `last`."""
        if self.file:
            plan.locate(first, last, self.index, self.file.fd, self.file.base)
            return
        plan.locate(first, last, self.index)
        if self.data is not None:
            plan.supply(first, last, self.data)

    def part(self, start: int, length: int) -> Part:
        if self.file:
            return FileRange(self.file, start, length)
        assert self.data is not None
        return self.data[start : start + length]
