"""What stands between a file that may be damaged or hostile and the library that parses it."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import CorruptDataError, MetadataError, ShardwiseError


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn whatever a reader's library raises into an error that names the file."""
    try:
        yield
    except (ShardwiseError, Warning):
        raise
    except Exception as error:  # Each parser and each codec has its own kinds.
        raise CorruptDataError(
            f"Cannot read {where}, which may be damaged, cut short or encrypted: {error}"
        ) from error


def refuse_entities(xml: str, where: str) -> None:
    """Call this before a library gets the XML, since those expand the entities that it declares."""
    if "<!ENTITY" in xml:
        raise MetadataError(f"{where}: its XML declares entities, which are never expanded.")
