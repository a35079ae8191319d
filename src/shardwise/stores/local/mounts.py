"""What kind of file system a path lies on."""

import functools
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

_MOUNT_TABLE = "/proc/self/mounts"
_NETWORK = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "fuse",
    "wekafs",
    "panfs",
    "9p",
)
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl"}


@dataclass
class Mount:
    point: str
    is_network: bool
    local_locks: set[str]  # The mount options that keep locks on this host.
    # Elsewhere the C library emulates `posix_fallocate` slowly, or it turns off compression.
    gains_by_reserving: bool = False

    def warn_if_locks_are_local(self) -> None:
        options, self.local_locks = self.local_locks, set()
        if options:
            warnings.warn(
                f"{self.point} is mounted with {', '.join(sorted(options))}, so locks hold on this "
                "host only. Writers on different hosts must not share a shard.",
                stacklevel=2,
            )


def mount_of(path: str) -> Mount:
    return next(m for m in _mounts() if f"{path}/".startswith(f"{m.point.rstrip('/')}/"))


@functools.cache
def _mounts() -> list[Mount]:
    """Deepest first. Where the system does not tell, take the care that a file server needs."""
    mounts = {"/": Mount("/", is_network=True, local_locks=set())}
    with suppress(OSError), open(_MOUNT_TABLE, errors="surrogateescape") as table:
        for line in table:
            _, escaped, kind, options, *_ = line.split()
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
            is_network = kind.startswith(_NETWORK) or kind == "autofs"
            local_locks = _LOCAL_LOCKS & set(options.split(","))
            mounts[point] = Mount(point, is_network, local_locks, kind in ("ext4", "xfs"))
    return sorted(mounts.values(), key=lambda mount: -len(mount.point))
