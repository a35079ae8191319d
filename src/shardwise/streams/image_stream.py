"""Write an OME-Zarr image frame by frame, while others read it."""

from __future__ import annotations

import atexit
import functools
import math
import os
import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shardwise.copying.any_array import StoredCells
from shardwise.engine.resize import with_length
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError
from shardwise.format import ome
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.documents import V3_KEY, Document
from shardwise.jobs.journal import Journal, check_idle
from shardwise.jobs.runner import Job
from shardwise.jobs.target import SCRATCH, Target
from shardwise.layout.choose import Chunks, Shards
from shardwise.nodes.changes import update_node
from shardwise.nodes.documents import STREAM, find_node, has_journal_of, is_unfinished
from shardwise.ome.calibration import Channel, channel_keys
from shardwise.ome.plan_levels import Levels
from shardwise.ome.windows import sample_windows
from shardwise.sources.corrections import Corrections
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import remove_tree
from shardwise.streams.backlog import Backlog
from shardwise.streams.growing_level import GrowingLevel
from shardwise.streams.plan_image import ImagePlan, plan_image
from shardwise.streams.tray import Tray

_BACKLOG_BYTES = 64 << 20
# What a waiting batch counts as at least, which bounds the lag behind small frames.
_MIN_BATCH_BYTES = 64 << 10
_MAX_CHORES = 32  # Each may hold a file open.


class ImageStream:
    """Takes frames as a camera gives them, and writes an OME-Zarr image that is always whole.

    The image grows by *steps* of its first axis, such as all planes of one time point. Readers see
    every step that was flushed, and a crash loses none of those. Use the stream in a `with` block,
    or call `close`.

    Args:
        target: A folder or URL.
        shape: The length of some of t, c and z, in that order, and of y and x. The first may be
            None, for a run of unknown length.
        dtype: The type of the pixels.
        scale: The step along some of t, z, y and x, such as `{"t": "5 s", "x": "170 nm"}`. Bare
            numbers are micrometres or seconds.
        channels: A name for each channel.
        levels: How many resolution levels the image gets, or "auto".
        coarsen: The factor between levels, for y and x or by axis.
        flush_seconds: How long a whole step waits for a flush at most. With None, only the end of
            a shard and `flush` publish steps.
        chunks: The unit of compression and of reading.
        shards: The pixels in one file, or None for a file for each chunk.
        compressors: The codecs, such as "blosc-lz4".
        resume: Go on after the last whole step of the image that is there, if there is one.
        overwrite: Replace an array or a group, at once.
        storage_options: Options for a URL.
        fsync: Whether a flush waits for the disk.
        locking: Whether the stream claims its target, and takes locks.

    Examples:
        >>> shape = {"t": None, "c": 2, "y": 48, "x": 64}
        >>> with sw.ImageStream("run.zarr", shape=shape, dtype="uint16") as stream:
        ...     for number in range(6):
        ...         stream.append(np.full((48, 64), number, "uint16"))
        >>> sw.open("run.zarr")["0"][:, :, 0, 0].tolist()
        [[0, 1], [2, 3], [4, 5]]
    """

    def __init__(
        self,
        target: Any,
        *,
        shape: Mapping[str, int | None],
        dtype: DTypeLike,
        scale: Mapping[str, float | str] | None = None,
        channels: Sequence[str] | None = None,
        levels: Levels = 1,
        coarsen: PerAxis = 2,
        flush_seconds: float | None = 1.0,
        chunks: Chunks = "auto",
        shards: Shards = "auto",
        compressors: Compressors = "auto",
        resume: bool = False,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        fsync: bool = True,
        locking: bool = True,
    ) -> None:
        seconds: Any = flush_seconds
        if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise ArgumentError(f"flush_seconds is {seconds!r}; expected seconds, or None.")
        self._store = store = open_store(target, Access(True, fsync, locking), storage_options)
        meaning = Corrections.parse(None, scale, channels)
        plan = plan_image(
            store, shape, dtype, meaning, levels, coarsen, chunks, shards, compressors
        )
        with ExitStack() as stack:
            job = Job(resume=resume, overwrite=overwrite)
            self._journal, arrays = _claim(store, plan, job, stack)
            self._first, self._image = arrays[0], _open_levels(arrays, plan, stack)
            steps, is_clean = self._first.geometry.shape[0], self._journal.earlier is None
            if steps or not is_clean:
                self._image.resume(steps, is_clean=is_clean)
            self._frames = steps * self._image.step_planes
            self._has_windows = bool(self._frames)
            self._limit = plan.limit * self._image.step_planes if plan.limit else math.inf
            self._tray: Tray | None = None
            self._backlog = Backlog(_BACKLOG_BYTES, self._publish, flush_seconds)
            self._stack = stack.pop_all()
        self._process, self._is_closed, self._calling = os.getpid(), False, threading.RLock()
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        elif os.getpid() == self._process:
            try:
                self._end(pads=False)
            except Exception as error:  # The caller's own says more.
                if not isinstance(error, failure):
                    warnings.warn(f"The last frames were not stored. {error}", stacklevel=2)

    @property
    def frames(self) -> int:
        """The planes so far, with those that were stored before a `resume`."""
        return self._frames

    def append(self, frames: ArrayLike) -> None:
        """Copy the next planes, and return while they are written. This waits for a slow disk.

        Args:
            frames: One plane, or several in the order of the axes: `(n, y, x)`, or whole blocks
                such as `(n, c, z, y, x)`. Their type must fit the image's without loss.

        Examples:
            >>> with sw.ImageStream("z.zarr", shape={"z": 9, "y": 4, "x": 4}, dtype="u2") as stream:
            ...     stream.append(np.ones((3, 4, 4), "u1"))
            ...     stream.frames
            3
        """
        values = self._checked(frames)
        with self._calling:
            self._check_open()
            count = math.prod(values.shape[:-2])
            if self._frames + count > self._limit:
                raise ArgumentError(
                    f"The shape of {self._store} holds {self._limit:,} frames, and these would "
                    f"make {self._frames + count:,}. For an open length, make the first axis None."
                )
            self._hand_over(values)

    def flush(self) -> None:
        """Return once every whole step so far is stored, and visible to readers.

        Examples:
            >>> with sw.ImageStream("t.zarr", shape={"t": 9, "y": 4, "x": 4}, dtype="u1") as stream:
            ...     stream.append(np.ones((4, 4), "u1"))
            ...     stream.flush()
            ...     sw.open("t.zarr")["0"].shape
            (1, 4, 4)
        """
        with self._calling:
            self._check_open()
            self._backlog.add(self._publish)
            self._backlog.finish()

    def close(self) -> None:
        """Store what is left. An incomplete last step is padded with zeros, with a warning.

        Examples:
            >>> stream = sw.ImageStream("end.zarr", shape={"t": None, "y": 4, "x": 4}, dtype="u1")
            >>> stream.append(np.ones((2, 4, 4), "u1"))
            >>> stream.close()
        """
        self._check_process()
        self._end(pads=True)

    def _checked(self, frames: ArrayLike) -> NDArray[Any]:
        step, dtype = self._first.geometry.shape[1:], self._first.metadata.dtype
        try:
            values = np.asarray(frames)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"These frames for {self._store} are no array: {error}") from error
        inner = values.shape[values.ndim > 2 :]
        if len(inner) < 2 or inner != step[-len(inner) :]:
            raise ArgumentError(
                f"Frames of shape {values.shape} do not fit {self._store}, whose planes have the "
                f"shape {step[-2:]} and whose steps {step}."
            )
        # NumPy counts it as safe to round 64-bit integers to floats.
        is_rounded = values.dtype.kind in "iu" and values.itemsize == 8 and dtype.kind in "fc"
        if is_rounded or not np.can_cast(values.dtype, dtype):
            raise ArgumentError(
                f"Frames of {values.dtype} could lose values as {dtype}, the type of "
                f"{self._store}. If they fit, convert them with astype."
            )
        return values

    def _hand_over(self, values: NDArray[Any]) -> None:
        dtype = self._first.metadata.dtype
        values = values[None] if values.ndim == 2 else values
        for outer in np.ndindex(values.shape[:-3]):
            rest = values[outer]
            while len(rest):
                if not (self._tray and self._tray.room):
                    self._tray = Tray(rest.shape[1:], dtype)
                planes, rest = rest[: self._tray.room], rest[self._tray.room :]
                nbytes = max(planes.size * dtype.itemsize, _MIN_BATCH_BYTES)
                self._backlog.make_room(nbytes)
                self._tray.put(planes)
                self._frames += len(planes)
                self._backlog.add(functools.partial(self._write, self._tray), nbytes)

    def _write(self, tray: Tray) -> None:
        planes = tray.take()
        while len(planes):
            self._journal.check()
            count = self._image.planes_to_shard_end
            self._image.add(planes[:count])
            if len(planes) >= count:
                self._publish()
            planes = planes[count:]

    def _publish(self, *, is_last: bool = False) -> None:
        self._journal.check()
        self._image.flush(is_last=is_last)
        if self._image.steps and not self._has_windows:
            self._has_windows = True
            update_node(self._store, functools.partial(_with_windows, self._first))

    def _end(self, *, pads: bool) -> None:
        """Whatever fails, the image stays as it was last flushed."""
        with self._calling:
            if self._is_closed:
                return
            self._is_closed = True
            atexit.unregister(self._close_at_exit)
            count, step_planes = self._frames, self._image.step_planes
            begun = count % step_planes
            with self._stack:
                try:
                    if begun and pads:
                        shape = (step_planes - begun, *self._first.geometry.shape[-2:])
                        self._hand_over(np.broadcast_to(self._first.metadata.fill, shape))
                        self._frames = count
                    self._backlog.add(functools.partial(self._publish, is_last=True))
                    self._backlog.finish()
                finally:
                    self._backlog.stop()
                    self._tray = None
                    with suppress(OSError):  # What is left behind harms nothing.
                        self._image.discard()
                if begun and not pads:
                    self._image.erase_unpublished()
        if begun:
            fate = "The others are stored as zeros" if pads else "It is left out"
            warnings.warn(
                f"The last step of {self._store} has {begun} of its {step_planes} planes. {fate}.",
                stacklevel=3,
            )

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise ArgumentError(
                f"The stream to {self._store} serves only the process that made it."
            )

    def _check_open(self) -> None:
        self._check_process()
        if self._is_closed:
            raise ArgumentError(f"The stream to {self._store} is closed.")


def _claim(
    store: Store, plan: ImagePlan, job: Job, stack: ExitStack
) -> tuple[Journal, list[StoredArray]]:
    """Own the image until `stack` closes, and return its levels. A new one has no step."""
    settings = {STREAM: True}
    # As for any job, `overwrite` beside `resume` replaces what was finished.
    if job.resume and find_node(store) and (not job.overwrite or has_journal_of(store, STREAM)):
        check_idle(store)
        if is_unfinished(store) and not has_journal_of(store, STREAM):
            raise ExistsError(f"{store} holds another unfinished job. Let that end first.")
        plan.stored_levels(store)  # A refusal leaves the journal of a killed run as it is.
        journal = stack.enter_context(Journal(store))
        journal.start(settings)
        remove_tree(store.child(SCRATCH))
        with store.transaction(V3_KEY):
            pass  # A lock that a kill left goes with its next holder.
        return journal, plan.stored_levels(store)
    target = Target(store, job)
    journal = stack.enter_context(target.claim(settings))
    target.publish(plan.levels | {"": plan.root})
    return journal, plan.stored_levels(store)


def _open_levels(arrays: list[StoredArray], plan: ImagePlan, stack: ExitStack) -> GrowingLevel:
    level, chores = None, Backlog(_MAX_CHORES)
    stack.callback(chores.stop)
    for stored, derive in reversed(list(zip(arrays, [*plan.derives, None], strict=True))):
        if not isinstance(folder := stored.store, LocalStore):
            spool = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-"))
            folder = LocalStore(spool, Access(write=True, fsync=False))
        level = GrowingLevel(stored, folder, chores, level, derive)
    assert level
    return level


def _with_windows(first: StoredArray, group: Document) -> Document:
    """Display windows from the first step, so that the image does not open black."""
    names, attributes = first.metadata.dimension_names or (), group["attributes"]
    if names[0] == "c":  # Most channels are still to come.
        return group
    cells = StoredCells(with_length(first, 0, 1))
    windows = sample_windows([cells], names.index("c") if "c" in names else None)
    sampled = channel_keys([Channel(window=window) for window in windows], cells.dtype)
    listed = ome.ome_of(attributes).get("omero", {}).get("channels", ())
    for channel, other in zip(listed, sampled["omero"]["channels"], strict=False):
        channel["window"] = other["window"]
    return group
