"""A target that is one file, such as an archive. It appears whole or not at all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from shardwise.errors import ExistsError
from shardwise.jobs.journal import Journal, check_idle
from shardwise.jobs.target import check_apart
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import ANY_VERSION, Access, Part, SizedParts, Store


def folder_and_name(
    location: str, access: Access, storage_options: StorageOptions
) -> tuple[Store, str]:
    """Of a file's path or URL."""
    above, slash, name = location.rpartition("/")
    return open_store(above or slash or ".", access, storage_options), name


class FileTarget:
    """Making one refuses a name that is taken, or that lies in what the job `reads`."""

    def __init__(self, folder: Store, name: str, overwrite: bool, reads: Iterable[Store]) -> None:
        self.folder, self.name, self._overwrite = folder, name, overwrite
        check_apart(folder.child(name), reads)
        folder.check_writable()
        check_idle(folder, name)
        self._check_free()

    def __str__(self) -> str:
        return f"{str(self.folder).rstrip('/')}/{self.name}"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Own the name. End the block with `write`."""
        with Journal(self.folder, file=self.name, is_atomic=True) as self._journal:
            self._journal.start()
            self._check_free()
            yield

    def write(self, parts: Iterable[Part], nbytes: int = 0) -> None:
        """A file that may exceed 100 GB needs `nbytes`, an upper bound of its size."""

        def confirmed() -> Iterator[Part]:
            yield from parts
            self._journal.settle()

        with self.folder.transaction(self.name) as commit:
            commit(SizedParts(confirmed(), nbytes), ANY_VERSION)

    def check_replaceable(self) -> None:
        """A subclass raises here if the file that is there is not of its kind."""

    def _check_free(self) -> None:
        if self.folder.stat(self.name) is None:
            if self.folder.child(self.name).names():
                raise ExistsError(f"{self} is a folder. Choose another name.")
        elif not self._overwrite:
            raise ExistsError(f"{self} already exists. To replace it, use overwrite.")
        else:
            self.check_replaceable()
