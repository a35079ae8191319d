from typing import final

@final
class Descriptor:
    """Opens a file, and closes it with its last user at the latest.

    In Python, a Ctrl-C during `os.open` would lose its result, and `__del__` would swallow one.
    """

    def __init__(self, path: str, flags: int) -> None: ...
    def close(self) -> None: ...
    @property
    def fd(self) -> int: ...

@final
class Latency:
    """Whether calls to a file system wait, judged by the latest of them."""

    def __init__(self, is_slow: bool = False) -> None: ...
    @property
    def is_slow(self) -> bool: ...
    def probe(self, path: str) -> None:
        """Open `path`, again until that is quick or the file system counts as slow."""

def size_if_same(path: str, fd: int) -> int | None:
    """The size of the file `fd` if opening `path` leads to it, and otherwise None."""

def flush(fd: int) -> None:
    """Close a copy of `fd`, which makes a file server's client send what was written."""
