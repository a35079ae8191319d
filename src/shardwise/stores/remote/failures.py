"""Turn obstore's errors into ours. Its messages can quote credentials, so none passes as it is."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from shardwise.errors import NotFoundError, StoreError
from shardwise.stores.base import Conflict, Overtaken
from shardwise.stores.remote.options import ENVIRONMENT_PREFIXES

_SECRET_NAME = re.compile("key|secret|token|sas|auth|cookie|headers|query|string", re.IGNORECASE)
_STATUS = re.compile(r"status code: (\d{3})([\w ]*)")
_RANGE_TROUBLE = re.compile(
    "range request|suffix range|range starting|content.range|Requested .* got", re.I
)
_CREDENTIAL_TROUBLE = re.compile(
    "/latest/(api/token|meta-data)|computeMetadata|/oauth2/|token request|credential provider", re.I
)
_DENIED = (
    "Check the credentials; for public data pass the storage option anon=True. Without the right "
    "to list a bucket, a server answers so for a missing key too, and shardwise will not guess."
)


class Absent(StoreError):
    """The server has no such key."""


class RangeRefused(StoreError):
    """The server did not send the range that was asked for."""


class Unsized(RangeRefused):
    """obstore cannot take a web server's reply: it tells no plain size, or fails in no UTF-8."""


class Unsupported(StoreError):
    """The server does not implement this request."""


class Unanswered(StoreError):
    """A request failed in a way that may pass, and it may or may not have taken effect."""


class BrokenOff(Unanswered):
    """A reply ended early. obstore resumes only the body of an object that has an ETag."""


def translate(error: Exception, verb: str, url: str, secrets: list[str]) -> Exception:
    """`verb` is "read", "write", "delete" or "list"."""
    text, action = str(error).partition("\n\nDebug source")[0], f"{verb} {url}"
    found = _STATUS.search(text)
    status = int(found[1]) if found else None
    # Of a server's reply only the code is kept: the rest may echo the request's headers.
    code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else ""
    reason = f"the server answered {found[1]}{found[2]} {code}".strip() if found else _cause(error)
    message = f"Cannot {action}: {redact(reason, secrets)}."

    # Neither is enough: a request for credentials may get 404, and obstore gives 405 this type.
    is_absent = isinstance(error, FileNotFoundError) and status in (404, None)
    if not is_absent and (_CREDENTIAL_TROUBLE.search(text) or (verb, status) == ("read", 404)):
        return Unanswered(
            f"Cannot {action}: no credentials could be obtained ({redact(reason, secrets)}). Set "
            "them in the environment or in storage_options; for public data pass anon=True there."
        )
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return NotFoundError(f"Cannot {action}: the bucket does not exist.")
    if "redirect without LOCATION" in text or code == "AuthorizationHeaderMalformed":
        return StoreError(
            f"Cannot {action}: the bucket is in another region. Name its region in AWS_REGION or "
            "in the storage option `region`."
        )
    if status in (401, 403):
        return StoreError(errno.EACCES, f"{message} {_DENIED}")
    is_refused = status in (304, 409, 412) or type(error).__name__ == "PreconditionError"
    if is_refused and verb == "write":  # No other request has a condition.
        return Conflict()
    if code == "InvalidBlockList":  # Whoever commits a blob on Azure discards others' blocks.
        return Overtaken(f"{message} Another upload to it finished first.")
    if is_absent or status == 404:
        return Absent(message)
    if status in (405, 501) or isinstance(error, NotImplementedError):
        return Unsupported(message)
    # obstore reports no status if the page that comes with it is gzip, or Latin-1.
    is_bad_page = url.startswith("http") and "utf-8" in reason
    if status is None and (is_bad_page or "content-length header missing" in text.lower()):
        return Unsized(message)
    if status == 416 or (status is None and _RANGE_TROUBLE.search(text)):
        return RangeRefused(message)
    if status in (408, 429) or code == "RequestTimeout" or (status or 0) >= 500:
        return Unanswered(message)
    if status is None and "HTTP error" in text:
        return BrokenOff(message) if "body" in reason else Unanswered(message)
    return RangeRefused(message) if status == 400 and not code else StoreError(message)


def _cause(error: Exception) -> str:
    """obstore's summary of a failure that has no status, with the system's reason."""
    summary, _, details = str(error).partition("\n\nDebug source")
    summary = summary.partition("error response:")[0].rpartition(" - ")[2]
    if reason := re.search(r'message: "([^"]*)"|(TimedOut|InvalidCertificate)', details):
        return f"{summary} ({reason[1] or reason[2]})"
    return summary


def redact(text: str, secrets: list[str]) -> str:
    text = re.sub(r"(://)[^/\s]*@|(://[^\s?]*)\?\S*", r"\1\2", text)
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def secrets_in(options: Mapping[str, Any]) -> list[str]:
    """The texts that look like credentials, in the options and the environment. Longest first."""
    variables = {n: v for n, v in os.environ.items() if n.startswith(ENVIRONMENT_PREFIXES)}
    texts = set(_secret_texts({"environment": variables, "options": options}, False))
    return sorted((t for t in texts | set(map(unquote, texts)) if len(t) > 3), key=len)[::-1]


def _secret_texts(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secret_texts(item, secret or bool(_SECRET_NAME.search(str(name))))
    elif secret and isinstance(value, str):
        yield value
