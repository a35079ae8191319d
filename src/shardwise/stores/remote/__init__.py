"""S3, Google Cloud Storage, Azure Blob Storage and web servers, through obstore."""

from collections.abc import Mapping
from typing import Any

from shardwise.errors import ReadOnlyError
from shardwise.stores.base import Access, Store
from shardwise.stores.remote.connection import connect
from shardwise.stores.remote.settings import parse_location
from shardwise.stores.remote.store import RemoteStore


def open_remote(url: str, access: Access, storage_options: Mapping[str, Any] | None) -> Store:
    """The store for a URL. This checks the URL and the options, and makes no request."""
    settings, path = parse_location(url, storage_options)
    store = RemoteStore(connect(settings), path, access)
    if access.write and settings.service == "http":
        raise ReadOnlyError(
            f"{store} is on a web server, which can only be read. To write to a bucket, use its "
            "s3://, gs:// or az:// URL."
        )
    return store
