"""Complete a user's options from the environment, and sort them into obstore's arguments."""

import os
import re
from datetime import timedelta
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.stores.remote.accounts import ENDPOINT_VARIABLES, with_account, with_own_keys
from shardwise.stores.remote.settings import ClientSettings

ENVIRONMENT_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_")

_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "default_headers",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "root_certificate",
    "timeout",
    "user_agent",
)
_RETRY_OPTIONS = ("backoff", "max_retries", "retry_timeout")
_SECONDS = r"\d{1,9}(\.\d*)?"
_SENT_AS_HEADERS = ("access_key_id", "session_token", "token", "bearer_token", "region")


def max_retries(settings: ClientSettings) -> int:
    given = str(settings.options.get("max_retries", 10))
    if not given.isdecimal():
        raise ArgumentError(f"max_retries is {given!r}; expected a whole number such as 10.")
    return int(given)


def store_arguments(settings: ClientSettings) -> dict[str, Any]:
    """The keyword arguments of obstore's class for the service."""
    service = settings.service
    variables = {name: os.environ.get(f"AWS_{name.upper()}") for name in _CLIENT_OPTIONS}
    inherited = {name: text for name, text in variables.items() if text and service == "s3"}
    options = with_account(service, inherited | settings.options)
    for name, value in options.items():
        if name.endswith(("timeout", "interval")) and re.fullmatch(_SECONDS, str(value)):
            options[name] = timedelta(seconds=float(value))
        elif name in _SENT_AS_HEADERS and not re.fullmatch("[!-~]*", str(value)):
            # obstore would panic.
            raise ArgumentError(f"The storage option {name!r} holds a space or a stray character.")
    options = with_own_keys(service, options)

    endpoints = [options.pop("endpoint", None), options.pop("base_url", None)]
    endpoints += map(os.environ.get, ENDPOINT_VARIABLES.get(service, ()))
    if endpoint := next(filter(None, endpoints), ""):
        if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?(/[\w./~-]*)?", str(endpoint)):
            raise ArgumentError(
                f"The endpoint for {settings.root} must look like https://host or http://host:9000."
            )
        # For S3 this name outranks every variable.
        name = {"s3": "aws_endpoint_url_s3", "gs": "base_url"}.get(service, "endpoint")
        options[name] = endpoint.rstrip("/")
    if (endpoint or settings.root).startswith("http://"):
        options.setdefault("allow_http", True)

    arguments = {
        "client_options": _take(options, _CLIENT_OPTIONS),
        "retry_config": _take(options, _RETRY_OPTIONS) | {"max_retries": max_retries(settings)},
    }
    if service != "http":
        return arguments | _take(options, ("credential_provider",)) | {"config": options}
    options.pop("skip_signature", None)
    if options:
        raise ArgumentError(
            f"The storage option {next(iter(options))!r} does not apply to a web server. "
            "For a bucket, use its s3://, gs:// or az:// URL."
        )
    return arguments


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
