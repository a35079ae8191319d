"""Complete a user's options from the environment, and sort them into obstore's arguments."""

import configparser
import os
import re
from collections.abc import Mapping
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.stores.remote.settings import Settings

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
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}
_SENT_AS_HEADERS = ("access_key_id", "session_token", "token", "bearer_token", "region")
_AWS_CREDENTIALS = ("access_key_id", "skip_signature", "credential_provider")


def max_retries(settings: Settings) -> int:
    given = str(settings.options.get("max_retries", 10))
    if not given.isdecimal():
        raise ArgumentError(f"max_retries is {given!r}; expected a whole number such as 10.")
    return int(given)


def store_arguments(settings: Settings) -> dict[str, Any]:
    """The keyword arguments of obstore's class for the service."""
    options, service = dict(settings.options), settings.service
    if service == "s3":
        options = _aws_defaults(options) | options
    elif service == "az":
        text = options.pop("connection_string", os.environ.get("AZURE_STORAGE_CONNECTION_STRING"))
        options = _azure_defaults(text or "") | options

    endpoints = [options.pop("endpoint", None), options.pop("base_url", None)]
    endpoints += map(os.environ.get, _ENDPOINT_VARIABLES.get(service, ()))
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
    for name in _SENT_AS_HEADERS:
        if not re.fullmatch("[!-~]*", str(options.get(name, ""))):  # obstore would panic.
            raise ArgumentError(f"The storage option {name!r} holds a space or a stray character.")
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


def _azure_defaults(connection_string: str) -> dict[str, str]:
    fields = (field.strip().partition("=") for field in connection_string.split(";"))
    return {
        _CONNECTION_STRING[name]: text for name, _, text in fields if name in _CONNECTION_STRING
    }


def _aws_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """What the AWS tools would use and obstore does not look at. This removes `profile`."""
    variables = {n[4:].lower(): v for n, v in os.environ.items() if n.startswith("AWS_") and v}
    defaults = {name: variables[name] for name in _CLIENT_OPTIONS if name in variables}
    chosen = options.pop("profile", None)
    name = chosen or variables.get("profile")
    profile = _aws_profile(name or "default", variables)
    if "region" in profile and not {"region", "default_region"} & variables.keys():
        defaults["region"] = profile["region"]
    if "endpoint_url" in profile and not any(map(os.environ.get, _ENDPOINT_VARIABLES["s3"])):
        defaults["endpoint"] = profile["endpoint_url"]

    given = options if chosen else variables | options
    if any(str(given.get(key)).lower() not in ("none", "false") for key in _AWS_CREDENTIALS):
        return defaults
    if name and "aws_access_key_id" not in profile:
        raise ArgumentError(
            f"The AWS profile {name!r} is missing or holds no access key. For single sign-on or a "
            "role, set the variables that `aws configure export-credentials --format env` prints, "
            "or pass a credential_provider in storage_options."
        )
    keys = ("access_key_id", "secret_access_key", "session_token")
    return defaults | {key: profile[f"aws_{key}"] for key in keys if f"aws_{key}" in profile}


def _aws_profile(name: str, variables: Mapping[str, str]) -> dict[str, str]:
    files = (
        variables.get("config_file", "~/.aws/config"),
        variables.get("shared_credentials_file", "~/.aws/credentials"),
    )
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        try:
            parser.read(os.path.expanduser(file), "utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its message quotes the file's lines.
            raise ArgumentError(f"{file} is not a valid AWS settings file.") from None
    sections = filter(parser.has_section, (f"profile {name}", name))
    return {key: value for section in sections for key, value in parser.items(section)}
