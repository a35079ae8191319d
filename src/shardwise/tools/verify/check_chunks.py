"""Decode every stored chunk, and note each that fails."""

import re
import threading
from collections.abc import Mapping
from posixpath import join

import numpy as np

from shardwise.engine.list_shards import list_array
from shardwise.engine.read import read
from shardwise.engine.requests import boxes_request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, StoreError
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.selection import Indices
from shardwise.format.shard_index import ABSENT
from shardwise.jobs.runner import progress_bar
from shardwise.kernel import DamagedChunk, thread_count
from shardwise.stores.strays import is_stray, is_temporary
from shardwise.threads import map_all, run_all, stop_if_cancelled
from shardwise.tools.verify.report import Finding, Report

# What one task decodes at a time, and what all tasks may hold together.
_BATCH_BYTES, _BATCH_CHUNKS = 4 << 20, 4096
_MEMORY = 256 << 20
_BYTES_PER_SLOT = 64

_CHUNK_KEY = re.compile(r"(c|\d+)([./]\d+)*")


def find_damage(arrays: Mapping[str, StoredArray], report: Report) -> set[str]:
    """Returns the paths of the damaged arrays."""
    damaged, counting = set[str](), threading.Lock()
    waits = max((stored.store.concurrency for stored in arrays.values()), default=1)
    listed = map_all(lambda p: _stored_shards(p, arrays[p], report, damaged), list(arrays), waits)
    shards = dict(zip(arrays, listed, strict=True))

    def check(task: tuple[str, int]) -> None:
        path, number = task
        key = f"{path}/{arrays[path].metadata.shard_key(number)}".lstrip("/")
        chunks, findings = _check_shard(arrays[path], number, key)
        with counting:
            if findings:
                damaged.add(path)
            report.damaged += findings
            report.shards += chunks is not None
            report.chunks += chunks or 0
            advance(1)

    with progress_bar("Checking", sum(map(len, shards.values())), None) as advance:
        tasks = ((path, number) for path, numbers in shards.items() for number in map(int, numbers))
        run_all(check, tasks, min(map(_workers, arrays.values()), default=1))
    report.arrays = len(arrays)
    report.unprotected = sum(not _has_checksums(stored.metadata) for stored in arrays.values())
    return damaged


def _stored_shards(
    path: str, stored: StoredArray, report: Report, damaged: set[str]
) -> range | Indices:
    if not stored.store.can_list:  # Asking first would double the requests.
        return range(stored.geometry.shard_count)
    unreachable = set()

    def note(key: str, error: StoreError) -> None:
        unreachable.add(key)
        damaged.add(path)
        report.damaged.append(Finding.of(join(path, key).rstrip("/"), error))

    listing = list_array(stored, note)
    report.leftovers.extend([join(path, key) for key in listing.others if is_temporary(key)])
    others = [key for key in listing.others if not is_stray(key) and key not in unreachable]
    if unread := sorted(filter(_CHUNK_KEY.fullmatch, others)):
        # Some writers leave chunks behind when an array shrinks. Others have no such excuse.
        form = stored.metadata.shard_key(0) if stored.geometry.shard_count else None
        misnamed = [key for key in unread if form and re.sub(r"\d+", "0", key) != form]
        keys, findings = (misnamed, report.unchecked) if misnamed else (unread, report._notes)
        reason = f"its metadata has no place for {len(keys):,} of its chunks, such as {keys[0]!r}"
        findings.append(Finding(path, reason))
    return listing.shards


def _check_shard(stored: StoredArray, number: int, key: str) -> tuple[int | None, list[Finding]]:
    """How many chunks the shard holds, or None if there is no shard, and what is wrong."""
    try:
        if (shard := stored.find_shard(number)) is None:
            stored.store.check_reachable(stored.metadata.shard_key(number))
            return None, []
        slots = np.flatnonzero(shard.index[:, 0] != ABSENT)
        slots = slots[np.argsort(shard.index[slots, 0])]
        step = max(1, min(_BATCH_CHUNKS, _BATCH_BYTES // stored.metadata.chunk_nbytes))
        geometry, findings = stored.geometry, []
        for at in range(0, len(slots), step):
            coords = geometry.chunk_coords(number * geometry.slots + slots[at : at + step])
            coords = coords[(coords < geometry.chunk_grid).all(axis=1)]  # No other is ever read.
            findings += _check_chunks(stored, coords, key)
        return len(slots), findings
    except CorruptDataError as error:
        return 0, [Finding(key, str(error.__cause__ or error))]
    except StoreError as error:
        if not stored.store.has_files:  # A server that fails says nothing about the data.
            raise
        return 0, [Finding.of(key, error)]
    finally:
        stored.forget(number)


def _check_chunks(stored: StoredArray, coords: Indices, key: str) -> list[Finding]:
    """A read stops at its first damaged chunk, so a batch that fails is halved."""
    stop_if_cancelled()
    chunks = np.array(stored.geometry.chunks, np.int64)
    starts, shape = coords * chunks, (len(coords), *stored.geometry.chunks)
    places = np.column_stack([np.arange(len(coords)), np.zeros_like(starts)])
    try:
        read(stored, boxes_request(starts, starts + chunks, places, shape))
        return []
    except CorruptDataError as error:
        if not isinstance(damage := error.__context__, DamagedChunk):
            raise
        if len(coords) == 1:
            return [Finding(key, damage.reason, tuple(coords[0].tolist()))]
    halves = np.array_split(coords, 2)
    return [finding for half in halves for finding in _check_chunks(stored, half, key)]


def _workers(stored: StoredArray) -> int:
    held = 3 * max(min(_BATCH_BYTES, stored.shard_nbytes), stored.metadata.chunk_nbytes)
    fitting = _MEMORY // (held + _BYTES_PER_SLOT * stored.geometry.slots)
    return max(1, min(fitting, max(thread_count(), stored.store.concurrency)))


def _has_checksums(metadata: ArrayMetadata) -> bool:
    if (codecs := metadata.pipeline) is None:
        return any(name in str(metadata.codecs) for name in ("crc32", "adler32", "fletcher32"))
    is_checked_stream = codecs.method in ("gzip", "zlib") and not codecs.blosc
    return codecs.inner_crc or codecs.outer_crc or codecs.zstd_checksum or is_checked_stream
