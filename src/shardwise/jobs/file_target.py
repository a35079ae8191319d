"""A target that is one file, such as an archive. It appears whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from shardwise.errors import ExistsError
from shardwise.jobs.journal import Journal, check_idle
from shardwise.jobs.target import check_apart
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import ANY_VERSION, Access, Part, SizedParts, Store
from shardwise.stores.local.files import File, FileRange
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import TEMPORARY_SUFFIX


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

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """In place of `write`, for a writer that seeks. The file is published as the block ends."""
        folder = self.folder
        with folder.transaction(self.name) as commit, ExitStack() as stack:
            file: IO[bytes]
            if isinstance(folder, LocalStore):
                name = self.name + TEMPORARY_SUFFIX
                folder.remove(name, name + TEMPORARY_SUFFIX)  # What a killed job left.
                stack.callback(folder.remove, name)
                file = stack.enter_context(open(f"{folder.root}/{name}", "xb"))
            else:
                file = stack.enter_context(tempfile.NamedTemporaryFile())
            yield file
            file.flush()
            self._journal.settle()
            if not (isinstance(folder, LocalStore) and folder.link(name, self.name)):
                whole = File(file.name)
                commit(SizedParts([FileRange(whole, 0, whole.size)], whole.size), ANY_VERSION)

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
