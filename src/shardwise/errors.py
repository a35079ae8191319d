"""Every error that shardwise raises on purpose. Each is also the builtin a caller would catch."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class ShardwiseError(Exception):
    """The base of all errors raised by shardwise. Each is also the builtin error that fits.

    Examples:
        >>> try:
        ...     sw.open("missing.zarr")
        ... except sw.ShardwiseError as error:
        ...     isinstance(error, FileNotFoundError)
        True
    """


class CorruptDataError(ShardwiseError, ValueError):
    """Stored bytes are damaged. The message names the shard and the chunk.

    Examples:
        >>> from pathlib import Path
        >>> array = sw.create_array("ramp.zarr", data=np.arange(4))
        >>> _ = Path("ramp.zarr/c/0").write_bytes(b"oops")
        >>> array[...]
        Traceback (most recent call last):
        shardwise.errors.CorruptDataError: ...'c/0'...
    """


class ArgumentError(ShardwiseError, ValueError):
    """An argument cannot work."""


class SelectionError(ShardwiseError, IndexError):
    """An index is malformed or out of range."""


class MetadataError(ShardwiseError, ValueError):
    """Stored metadata is broken, unsupported or past a limit."""


class NotFoundError(ShardwiseError, FileNotFoundError):
    """No array or group is there."""


class MemberNotFoundError(NotFoundError, KeyError):
    """A group has no member of that name."""


class ExistsError(ShardwiseError, FileExistsError):
    """Something is in the way of a new array or group."""


class ReadOnlyError(ShardwiseError, PermissionError, ValueError):
    """A write to something that was opened for reading, or can only be read."""


class StoreError(ShardwiseError, OSError):
    """The file system or the server failed or refused."""

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class MissingExtraError(ShardwiseError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an extra, so that a missing one names its install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}. "
            f'In the shardwise folder, run: pip install ".[{extra}]"'
        ) from error


_muting = threading.RLock()


@contextmanager
def muted(category: type[Warning] = Warning) -> Iterator[None]:
    """Threads take turns: two `catch_warnings` that overlap would leave the program muted."""
    with _muting, warnings.catch_warnings(action="ignore", category=category):
        yield


def _renew_lock() -> None:
    global _muting
    _muting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
