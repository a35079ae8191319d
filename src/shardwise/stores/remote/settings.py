"""From a URL and `storage_options` to what a client needs."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from shardwise.errors import ArgumentError
from shardwise.stores.base import clean_path

Service = Literal["s3", "gs", "az", "http"]

_SERVICES: dict[str, Service] = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "az"),
    **dict.fromkeys(("http", "https"), "http"),
}

# What s3fs, gcsfs and adlfs call obstore's options.
_ALIASES = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    **dict.fromkeys(("endpoint_url", "endpoint_url_s3", "google_base_url"), "endpoint"),
    **dict.fromkeys(("azure_endpoint", "azure_storage_endpoint"), "endpoint"),
    "region_name": "region",
    "requester_pays": "request_payer",
    "headers": "default_headers",
    "sas_token": "sas_key",
}
_NESTED = ("config", "client_kwargs", "client_options", "retry_config")


@dataclass(frozen=True)
class ClientSettings:
    """A bucket or a web server, and how to reach it. Only `root` is free of credentials."""

    service: Service
    root: str
    options: dict[str, Any] = field(repr=False)
    query: str = field(default="", repr=False)

    @property
    def bucket(self) -> str:
        return self.root.partition("://")[2]


def parse_location(
    url: str, storage_options: Mapping[str, Any] | None
) -> tuple[ClientSettings, str]:
    """The settings for a URL's bucket or server, and the path within that."""
    scheme, _, rest = url.strip().partition("://")
    if (service := _SERVICES.get(scheme.lower())) is None:
        raise ArgumentError(
            f"Cannot open a {scheme}:// URL; expected s3://, gs://, az://, http:// or https://."
        )
    options = _flat(storage_options or {})
    if service == "http":
        return _parse_web(f"{scheme}://{rest}", options)
    if service == "az":
        rest, _, signature = rest.partition("?")
        if signature:
            options["sas_key"] = signature
    bucket, _, path = rest.partition("/")
    if service == "az" and "@" in bucket:
        bucket, _, host = bucket.partition("@")
        options.setdefault("account_name", host.partition(".")[0])
        if "." in host and not host.lower().endswith(".core.windows.net"):
            options.setdefault("endpoint", f"https://{host.replace('.dfs.', '.blob.', 1)}")
    if not re.fullmatch(r"[\w.$-]+", bucket, re.ASCII):
        raise ArgumentError(
            f"Expected a URL like {service}://bucket/path. Credentials and a server's address "
            "belong in storage_options."
        )
    return ClientSettings(service, f"{service}://{bucket}", options), clean_path(path)


def _parse_web(url: str, options: dict[str, Any]) -> tuple[ClientSettings, str]:
    try:
        parts = urlsplit(url)
        valid = parts.hostname and parts.port != 0
    except ValueError:  # Its message may quote a password.
        valid = False
    if not valid:
        raise ArgumentError("Expected a URL like https://host/path or https://host:port/path.")
    login, _, host = parts.netloc.rpartition("@")
    if login:
        basic = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        headers = options.get("default_headers", {})
        options["default_headers"] = {**headers, "Authorization": f"Basic {basic}"}
    settings = ClientSettings("http", f"{parts.scheme}://{host.lower()}", options, parts.query)
    return settings, clean_path(unquote(parts.path))


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """One level of options under obstore's names, which is also what a command line can give."""
    if not isinstance(options, Mapping):
        raise ArgumentError(f"storage_options must be a dict, not a {type(options).__name__}.")
    flat: dict[str, Any] = {}
    for given, value in options.items():
        name = str(given).lower().replace("-", "_").removeprefix("aws_")
        if value is None:
            continue
        if name in _NESTED:
            flat |= _flat(value)
        elif (name, value) == ("token", "anon"):
            flat["skip_signature"] = True
        else:
            # A key that was read from a file often ends in a line break.
            flat[_ALIASES.get(name, name)] = value.strip() if isinstance(value, str) else value
    return flat
