"""tifffile logs much damage and goes on, with zeros for what is lost. Here that is an error."""

import logging
import re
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

_reports = ContextVar[list[str] | None]("reports", default=None)


@contextmanager
def strictly(where: str) -> Iterator[None]:
    reports: list[str] = []
    token = _reports.set(reports)
    try:
        with blaming(where):
            yield
    finally:
        _reports.reset(token)
    if reports:
        raise CorruptDataError(f"{where} is damaged or cut short: {reports[0]}")


def _listen(method: str) -> None:
    """A filter or a handler would hear nothing once the application has turned logging down."""
    logger = logging.getLogger("tifffile")
    log = getattr(logger, method)

    def report(message: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        tag = _UNREAD_TAG.search(str(message))
        is_loss = int(tag[1]) in _NEEDED_TAGS if tag else method == "error"
        if is_loss and (reports := _reports.get()) is not None:
            reports.append(str(message))
        else:
            log(message, *args, stacklevel=stacklevel + 1, **options)

    setattr(logger, method, report)


_listen("error")
_listen("warning")
