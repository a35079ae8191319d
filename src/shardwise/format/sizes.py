"""Amounts of bytes, as people read and type them."""

from shardwise.errors import ArgumentError

Size = int | str


def format_size(nbytes: float) -> str:
    import humanfriendly

    return humanfriendly.format_size(round(nbytes))


def parse_size(size: Size, what: str) -> int:
    import humanfriendly

    try:
        nbytes = humanfriendly.parse_size(size) if isinstance(size, str) else int(size)
    except (humanfriendly.InvalidSize, TypeError, ValueError):
        nbytes = 0
    if nbytes <= 0:
        raise ArgumentError(f"{what}: {size!r} is not a size such as '512MB' or '2 GiB'.")
    return nbytes
