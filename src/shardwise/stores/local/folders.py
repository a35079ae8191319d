"""List and delete trees of folders, with many calls in flight where each has to wait."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

from shardwise.stores.strays import is_deleted
from shardwise.threads import batched, run_all

_ABSENT = (FileNotFoundError, NotADirectoryError)
_PAGE_FILES = 4096
# Even on a local disk, removing a folder may wait until the disk has discarded its block.
_FOLDER_WORKERS = 16

# A folder's key with its final slash, and the real paths that lead from the root down to it.
_Folder = tuple[str, tuple[str, ...]]
_Listed = tuple[str, os.DirEntry[str]]


def files_below(root: str, workers: int) -> Iterator[tuple[str, os.stat_result]]:
    """Each file's key and status, in any order. Links are followed unless they make a loop."""
    for page in batched(_walk(root, workers, [], follow_links=True), _PAGE_FILES):
        yield from _statuses(page, workers)


def tree_below(root: str, workers: int, folders: list[str]) -> Iterator[_Listed]:
    """Yield the files and links, which are not followed. Then add the keys of the `folders`."""
    seen: list[_Folder] = []
    yield from _walk(root, workers, seen, follow_links=False)
    folders += (key.rstrip("/") for key, _ in seen)


def empty_folder(root: str, keep: tuple[str, ...], workers: int) -> None:
    """Delete everything but the files `keep`. What links lead to stays."""
    folders: list[_Folder] = []
    for page in batched(_walk(root, workers, folders, follow_links=False), _PAGE_FILES):
        paths = [item.path for key, item in page if key not in keep and not is_deleted(key)]
        run_all(_unlink, paths, workers)
    by_depth: dict[int, list[str]] = {}
    for _, trail in folders:
        by_depth.setdefault(len(trail), []).append(trail[-1])
    for depth in sorted(by_depth, reverse=True):
        run_all(remove_folder, by_depth[depth], max(workers, _FOLDER_WORKERS))


def remove_folder(path: str) -> None:
    """It stays if a file server keeps deleted files in it, which some process still has open."""
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or not all(
            is_deleted(k) for k, _ in files_below(path, 1)
        ):
            raise


def _walk(root: str, workers: int, seen: list[_Folder], follow_links: bool) -> Iterator[_Listed]:
    """Yield all that is no folder, and add the folders below `root` to `seen`."""
    waiting: list[_Folder] = [("", (root,))]
    files: list[_Listed] = []

    def scan(folder: _Folder) -> None:
        prefix, trail = folder
        with suppress(*_ABSENT), os.scandir(trail[-1]) as items:
            for item in items:
                if not item.is_dir(follow_symlinks=follow_links):
                    files.append((prefix + item.name, item))
                    continue
                real = os.path.realpath(item.path) if item.is_symlink() else item.path
                if real not in trail:
                    waiting.append(found := (f"{prefix}{item.name}/", (*trail, real)))
                    seen.append(found)

    while waiting:
        folders, waiting[-workers:] = waiting[-workers:], []
        run_all(scan, folders, workers)
        yield from files
        files.clear()


def _statuses(page: list[_Listed], workers: int) -> list[tuple[str, os.stat_result]]:
    found = []

    def look_up(listed: _Listed) -> None:
        key, item = listed
        with suppress(FileNotFoundError):  # Renamed by a writer meanwhile.
            found.append((key, item.stat(follow_symlinks=item.is_file())))

    run_all(look_up, page, workers)
    return found


def _unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
