"""Files that lie among the data and are no part of it."""

import re

LOCK_SUFFIX = ".__lock"
TEMPORARY_SUFFIX = ".__tmp"
# Of the folder in which a job builds what will replace its neighbour.
REPLACEMENT_SUFFIX = ".shardwise-new"

_DESKTOP_FILES = (".ds_store", "thumbs.db", "desktop.ini", "__macosx")
_DELETED_WHILE_OPEN = re.compile(r"\.(nfs|fuse_hidden)[0-9a-f]{4,}")


def is_temporary(key: str) -> bool:
    """Whether a writer that is at work, or one that died, made this file."""
    return key.endswith((LOCK_SUFFIX, TEMPORARY_SUFFIX, REPLACEMENT_SUFFIX))


def is_deleted(key: str) -> bool:
    """Whether NFS or FUSE keeps a deleted file under this name, until its last user closes it."""
    return bool(_DELETED_WHILE_OPEN.fullmatch(key.rpartition("/")[2]))


def is_stray(key: str) -> bool:
    """Whether a file is a writer's temporary one, or was left by a file browser or server."""
    name = key.rpartition("/")[2].lower()
    return is_temporary(name) or name in _DESKTOP_FILES or name.startswith("._") or is_deleted(name)
