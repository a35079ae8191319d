"""Who is at work on a target, and whether they still live."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import ExistsError
from shardwise.format.documents import load_json
from shardwise.text import printable

# Where there are no locks, a claim is renewed this often, and is void after this long.
RENEW_SECONDS, DEAD_SECONDS = 10, 60

# The runs of this process that have not ended.
LIVE_RUNS: set[str] = set()


class Holder(NamedTuple):
    run: str
    host: str
    process: int
    system: str  # Equal where process ids mean the same. Containers may share a host's name.
    time: float  # Of the last sign of life.

    @classmethod
    def new(cls) -> "Holder":
        return cls(os.urandom(8).hex(), socket.gethostname(), os.getpid(), _system(), time.time())

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Holder | None":
        """The one that a journal or a lock file names."""
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            run, host, process, system, seen = (record["holder"][name] for name in cls._fields)
            if str(run).isalnum():
                return cls(str(run), str(host), int(process), str(system), float(seen))
        return None

    def seems_alive(self) -> bool:
        """Judge without a lock: by its last sign of life and, on this system, by its process."""
        if time.time() - self.time > DEAD_SECONDS:
            return False
        if (self.host, self.system) != (socket.gethostname(), _system()):
            return True
        if self.process == os.getpid():
            return self.run in LIVE_RUNS
        try:
            os.kill(self.process, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return True


def parse_record(data: bytes) -> dict[str, Any]:
    """A journal or a lock file. A damaged one says nothing, so that `overwrite` can replace it."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := load_json(data), dict):
            return record
    return {}


def in_use(target: object, holder: Holder | None, *, by_lock: bool) -> ExistsError:
    who = f"process {holder.process} on {printable(holder.host)}" if holder else "another process"
    lapse = "" if by_lock else f" The claim of a job that was killed lapses in {DEAD_SECONDS} s."
    return ExistsError(
        f"{target} is being written by {who}. Wait for that job to end, or stop it.{lapse}"
    )


def _system() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""
