"""tifffile logs much damage and goes on, with zeros for what is lost. Here that is an error."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from shardwise.errors import CorruptDataError
from shardwise.sources.guards import blaming

# These say where the pixels are, what they mean, or (270) what the axes are. Files that are whole
# often have others that cannot be parsed.
_NEEDED_TAGS = {*range(256, 260), 262, 270, 273, *range(277, 280), 284, 317, *range(322, 326)}
_NEEDED_TAGS |= {330, 339, 347}
_UNREAD_TAG = re.compile(r"TiffTag\.fromfile.*TiffTag (\d+)")
# Versions of tifffile differ in which of these they log as errors, and which as warnings.
_LOSS = re.compile(
    r"or corrupted file|shaped series (failed|axes do|shape does|raised)|has no keyframes"
    r"|(OME|Philips|Indica) series raised"
)
# Planes that were planned and never acquired. They are counted, and warned of, elsewhere.
_UNFINISHED = re.compile(r"OME series (is missing|contains|missing NumPlanes)|MMStack is missing")

_reports = ContextVar[list[str] | None]("reports", default=None)


@contextmanager
def strictly(where: str) -> Iterator[None]:
    reports: list[str] = []
    token = _reports.set(reports)
    try:
        with _listening, blaming(where):
            yield
    finally:
        _reports.reset(token)
    if reports:
        raise CorruptDataError(f"{where} is damaged or cut short: {reports[0]}")


class _Listening:
    """Wraps two methods of tifffile's logger while any thread reads, and then puts them back.

    A filter or a handler would hear nothing once the application has turned logging down.
    """

    def __init__(self) -> None:
        self._lock, self._readers = threading.Lock(), 0
        self._found: dict[str, Any] = {}

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                logger = logging.getLogger("tifffile")
                self._found = {name: vars(logger).get(name) for name in ("error", "warning")}
                vars(logger).update({n: _reporting(n, getattr(logger, n)) for n in self._found})
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            for name, method in () if self._readers else self._found.items():
                attributes = vars(logging.getLogger("tifffile"))
                attributes[name] = method
                if method is None:
                    del attributes[name]

    def renew_lock(self) -> None:
        self._lock = threading.Lock()


def _reporting(method: str, log: Any) -> Any:
    def report(message: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        if _is_loss(str(message), method) and (reports := _reports.get()) is not None:
            reports.append(str(message))
        else:
            log(message, *args, stacklevel=stacklevel + 1, **options)

    return report


_listening = _Listening()
os.register_at_fork(after_in_child=_listening.renew_lock)


def _is_loss(message: str, level: str) -> bool:
    if tag := _UNREAD_TAG.search(message):
        return int(tag[1]) in _NEEDED_TAGS
    return bool(_LOSS.search(message)) or (level == "error" and not _UNFINISHED.search(message))
