"""JSON that is too large to hold at once: a journal's plan for 20,000 arrays has 50 MB."""

import json
from collections.abc import Callable, Iterator
from typing import Any

PIECE_BYTES = 256 << 10
_MANY_ENTRIES = 64


def json_pieces(value: Any, note: Callable[[bytes], None]) -> Iterator[bytes]:
    """`json.dumps(value)` in pieces of about PIECE_BYTES. `note` sees each of them first."""
    piece = bytearray()
    for text in _texts(value):
        if len(piece) > PIECE_BYTES:
            note(data := bytes(piece))
            yield data
            piece.clear()
        piece += text.encode()
    note(data := bytes(piece))
    yield data


def _texts(value: Any) -> Iterator[str]:
    """Only large dicts are taken apart, since `iterencode` is many times slower than `dumps`."""
    if not _is_large(value):
        yield json.dumps(value)
        return
    for n, (key, item) in enumerate([*value.items()]):  # Another thread may add to it.
        yield f"{', ' if n else '{'}{json.dumps(str(key))}: "
        yield from _texts(item)
    yield "}"


def _is_large(value: Any) -> bool:
    return type(value) is dict and (
        len(value) > _MANY_ENTRIES or any(map(_is_large, [*value.values()]))
    )
