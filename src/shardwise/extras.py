"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import MissingExtraError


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
