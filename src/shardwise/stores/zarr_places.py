"""The folder, archive or bucket behind a store of zarr-python's, which we open ourselves."""

from pathlib import Path
from typing import Any, NamedTuple

from zarr import storage

from shardwise.stores import open_store
from shardwise.stores.base import Access, Store, clean_path

# The options of s3fs that obstore has too. Any other changes what a request means.
_S3FS_OPTIONS = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
}


class NativePlace(NamedTuple):
    location: str
    storage_options: dict[str, Any] | None = None

    def open(self, path: str, access: Access) -> Store:
        if "://" in self.location:
            return open_store(self.location, access, self.storage_options).child(path)
        # An archive opened at its top would skip a folder that wraps everything, and `path` too.
        return open_store(f"{self.location}/{clean_path(path)}", access)


def native_place(store: Any, *, writing: bool) -> NativePlace | None:
    """None for any other store. A subclass or a wrapper may change the bytes, so it is other."""
    kind = type(store)
    if kind is storage.LocalStore:
        return NativePlace(_absolute(store.root))
    if kind is storage.ZipStore and store.read_only and store.path:
        return NativePlace(_absolute(store.path))
    if kind is storage.ObjectStore:
        return _obstore_place(store.store)
    if kind is storage.FsspecStore:
        files = getattr(store.fs, "sync_fs", store.fs)
        if type(files).__name__ == "LocalFileSystem":
            return NativePlace(_absolute(store.path.removeprefix("file://")))
        # s3fs finds credentials in more places than obstore, so reading stays with it.
        if type(files).__name__ == "S3FileSystem" and writing:
            return _s3fs_place(files.storage_options, store.path)
    return None


def _absolute(path: str | Path) -> str:
    """`abspath` would shorten `link/../x` by its text, where the system follows the link."""
    return str(Path(path).absolute())


def _obstore_place(store: Any) -> NativePlace | None:
    kind = type(store).__name__
    if kind == "LocalStore":
        return NativePlace(_absolute(store.prefix or "/"))
    options = {**(getattr(store, "client_options", None) or {})}
    options |= getattr(store, "retry_config", None) or {}
    if provider := getattr(store, "credential_provider", None):
        options["credential_provider"] = provider
    if kind == "HTTPStore":
        return NativePlace(store.url, options)
    scheme = {"S3Store": "s3", "GCSStore": "gs", "AzureStore": "az"}.get(kind)
    if scheme is None:
        return None
    config = dict(store.config)
    bucket = config.pop("container_name" if scheme == "az" else "bucket")
    return NativePlace(f"{scheme}://{bucket}/{store.prefix or ''}", config | options)


def _s3fs_place(given: dict[str, Any], path: str) -> NativePlace | None:
    options = given | given.get("client_kwargs", {})
    names = options.keys() - {"asynchronous", "client_kwargs"}
    if not names <= _S3FS_OPTIONS.keys():
        return None
    translated = {_S3FS_OPTIONS[name]: options[name] for name in names if options[name]}
    return NativePlace(f"s3://{path.removeprefix('s3://')}", translated)
