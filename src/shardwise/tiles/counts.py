"""Checks of the whole numbers that users give: sizes of batches, seeds and ranks."""

from typing import Any

import numpy as np

from shardwise.errors import ArgumentError


def check_rank(rank: int, world_size: int) -> None:
    if check_count(rank, "rank", least=0) >= check_count(world_size, "world_size"):
        raise ArgumentError(f"rank is {rank}, but must be less than world_size, {world_size}.")


def check_count(value: Any, what: str, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ArgumentError(f"{what} is {value!r}; expected a whole number of at least {least}.")
    return int(value)
