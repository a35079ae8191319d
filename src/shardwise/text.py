"""Text for people: sizes, counts, tables, and users' own text on its way to a terminal."""

from collections.abc import Sequence

from shardwise.errors import ArgumentError


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def spreadsheet_text(text: str) -> str:
    """Mark as text a cell that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_of(names: Sequence[object], shown: int = 1) -> str:
    """Such as "a, b and 3 more"."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(str, names[:shown])) + more


def text_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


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
