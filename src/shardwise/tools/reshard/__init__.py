"""Turn a dataset into sharded Zarr v3 where it lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

from shardwise import opening
from shardwise.array import Array
from shardwise.errors import CorruptDataError, StoreError
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.documents import Document
from shardwise.group import Group
from shardwise.jobs.cluster import connected
from shardwise.jobs.holder import parse_record
from shardwise.jobs.journal import Journal, check_idle
from shardwise.jobs.runner import Job
from shardwise.layout.choose import Chunks, Shards
from shardwise.layout.read_patterns import Reads
from shardwise.nodes.documents import JOURNAL_KEY, RESHARD_NOTE, is_resharding
from shardwise.stores.local.store import LocalStore
from shardwise.text import Size, parse_size
from shardwise.tools.reshard import metadata, record
from shardwise.tools.reshard.planning import survey
from shardwise.tools.reshard.refusals import another_job, open_folder
from shardwise.tools.reshard.run import LOST_SUFFIX, Resharding


def reshard(
    path: Any,
    *,
    chunks: Chunks | Literal["keep"] = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    reads: Reads = None,
    writes: PerAxis | None = None,
    max_files: int | None = None,
    memory: Size = "1GB",
    scheduler: Any = None,
    progress: bool | None = None,
    locking: bool = True,
) -> Array | Group:
    """Turn a Zarr array or hierarchy into what `convert` would give, in place, and return it.

    Stop every program that has the data open first. Nothing opens until the call has ended. An old
    file is deleted only once its values are synced, read back and compared, so after a kill or a
    full disk the same call finishes the work.

    Args:
        path: A folder of Zarr v2 or v3, on a local disk or a file server.
        chunks: The unit of compression and of reading, for the arrays that it fits; or "keep".
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "zstd:3"; or "keep".
        reads: The shapes that will be read, which "auto" is planned for.
        writes: What one writer owns, if the data will be written again.
        max_files: The most files in the whole result.
        memory: The budget, on top of which the process takes up to 300 MB.
        scheduler: A Dask client or its scheduler's address, to run on a cluster.
        progress: Whether to show a bar; by default, on a terminal.
        locking: Whether the job claims the folder. Without it, never run two at once.

    Examples:
        >>> _ = sw.create_array("a.zarr", data=np.arange(1, 9), chunks=2, shards=None)
        >>> array = sw.reshard("a.zarr", chunks="keep", shards=8)
        >>> array.shards, array[...]
        ((8,), array([1, 2, 3, 4, 5, 6, 7, 8]))
    """
    job = Job(parse_size(memory, "memory"), scheduler, progress=progress)
    layout = {"chunks": chunks, "shards": shards, "compressors": compressors}
    layout |= {"reads": reads, "writes": writes, "max_files": max_files}
    reshard_folder(root := open_folder(path, locking), layout, job)
    return opening.open(root.root)


def reshard_folder(
    root: LocalStore, layout: Document, job: Job, show: Callable[[str], None] = lambda _: None
) -> None:
    """The plan is made under the claim, so that it is of the data as it is now."""
    journal = Journal(root)
    journal.notes = {RESHARD_NOTE: None}  # Only a job that says so may take up such a record.
    with _on_cluster(job) as job, journal:
        if work := _prepare(root, journal.earlier, layout, job, show):
            with _advising():
                work.finish(journal)


def preview(root: LocalStore, layout: Document, job: Job, show: Callable[[str], None]) -> bool:
    """Show the plan, or refuse, without writing. Returns whether there is anything to do."""
    check_idle(root)
    found = root.read(JOURNAL_KEY)
    with _on_cluster(job) as job:
        earlier = parse_record(bytes(found.data)) if found else None
        return _prepare(root, earlier, layout, job, show) is not None


def _prepare(
    root: LocalStore,
    earlier: Document | None,
    layout: Document,
    job: Job,
    show: Callable[[str], None],
) -> Resharding | None:
    settings, work = record.as_settings(layout), None
    if earlier is not None:
        if not is_resharding(earlier):
            raise another_job(root) if earlier else record.damaged_journal(root)
        plan, log = record.read_record(root, earlier)
        record.check_settings(root, plan, settings)
        if not metadata.is_untouched(root, plan):
            with _advising():
                work = Resharding(root, plan, job, log)
    if work is None:
        plan, listings, linking, description = survey(root, layout, settings)
        if metadata.changes_nothing(root, plan):
            show(f"{root} has this layout already.")
            return None
        show(description)
        work = Resharding(root, plan, job, {}, listings, linking)
    show(work.describe())
    work.check_room()
    return work


@contextmanager
def _on_cluster(job: Job) -> Iterator[Job]:
    """One connection serves all waves, and a wrong address fails before anything changes."""
    with nullcontext() if job.scheduler is None else connected(job.scheduler) as client:
        yield replace(job, scheduler=client)


@contextmanager
def _advising() -> Iterator[None]:
    again = "run the same reshard again, which goes on from here."
    try:
        yield
    except CorruptDataError as error:
        found = str(error).rpartition(". ")[0] or error  # Its last sentence advises a write.
        raise CorruptDataError(
            f"{found}. Nothing else is lost. Put a sound copy of that file in its place or, to "
            f"give up its elements, add {LOST_SUFFIX} to its name. Then {again}"
        ) from error
    except OSError as error:
        cause = str(error).rstrip(".")
        raise StoreError(error.errno, f"{cause}. Once that is put right, {again}") from error
