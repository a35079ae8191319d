import numpy as np
from numpy.typing import NDArray

def read_files(paths: list[str], expected_bytes: int) -> tuple[memoryview, NDArray[np.int64]]:
    """The files' bytes one after another, and the length of each: -1 if it does not exist."""

def stat_files(paths: list[str]) -> NDArray[np.int64]:
    """A row for each: whether it is a folder, its size, time and inode. All -1 if `stat` fails."""
