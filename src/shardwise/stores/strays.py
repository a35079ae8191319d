"""Files that lie among the data and are no part of it."""

LOCK_SUFFIX = ".__lock"
TEMPORARY_SUFFIX = ".__tmp"

_DESKTOP_FILES = (".ds_store", "thumbs.db", "desktop.ini", "__macosx")


def is_temporary(key: str) -> bool:
    """Whether a writer that is at work, or one that died, made this file."""
    return key.endswith((LOCK_SUFFIX, TEMPORARY_SUFFIX))


def is_stray(key: str) -> bool:
    """Whether a file is a writer's temporary one, or was left by a file browser."""
    name = key.rpartition("/")[2].lower()
    return name in _DESKTOP_FILES or name.startswith("._") or is_temporary(name)
