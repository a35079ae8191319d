"""Decide whose account is used, where options, variables and the clouds' own files disagree."""

import configparser
import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from shardwise.errors import ArgumentError, MissingExtraError, StoreError, needs_extra
from shardwise.format.cached import cached_property
from shardwise.stores.remote.settings import Service

ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
}
_AZURE_SUFFIX = "core.windows.net"
_AWS_CREDENTIALS = ("access_key_id", "skip_signature", "credential_provider")
_REGIONS = ("region", "default_region")
# A profile with one of these gets its keys from a service or a program.
_FETCHED_BY = (
    *("role_arn", "sso_session", "sso_start_url"),
    *("login_session", "credential_process"),
)


@dataclass(frozen=True)
class _FixedCredentials:
    """A credential provider, which outranks the variables that obstore reads by itself."""

    values: dict[str, Any] = field(repr=False)

    def __call__(self) -> dict[str, Any]:
        return self.values | {"expires_at": None}


@dataclass
class ProfileCredentials:
    """A credential provider that has boto3 fetch and renew the keys of an AWS profile."""

    name: str | None  # None for the default one.
    region: str  # boto3 has no default for it.
    settings: dict[str, str] = field(repr=False)  # A profile that has changed is another one.

    def __call__(self) -> Any:
        try:
            return self._provider()
        except MissingExtraError:
            raise
        except Exception as error:  # botocore's kinds have no common base.
            code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
            reason = f"the server answered {code}" if code else str(error).partition("\n")[0]
        raise StoreError(
            f"The AWS profile {self.name or 'default'!r} gave no credentials: "
            f"{reason.rstrip('.')}. For single sign-on, run `aws sso login` first."
        )

    @cached_property
    def _provider(self) -> Any:
        with needs_extra("aws"):
            import boto3
            from obstore.auth.boto3 import Boto3CredentialProvider

        # boto3 may hand out keys with only ten minutes left, and obstore would keep them for 30.
        session = boto3.Session(profile_name=self.name, region_name=self.region)
        return Boto3CredentialProvider(session, ttl=timedelta(minutes=10))


def with_account(service: Service, options: dict[str, Any]) -> dict[str, Any]:
    """Add what the cloud's own tools would use and obstore does not look at."""
    options = dict(options)
    defaults = {"s3": _aws_defaults, "gs": _google_defaults, "az": _azure_defaults}.get(service)
    return defaults(options) | options if defaults else options


def with_own_keys(service: Service, options: dict[str, Any]) -> dict[str, Any]:
    """obstore would mix the environment's session token or account key into what was given."""
    if service == "s3" and {"access_key_id", "secret_access_key"} <= options.keys():
        keys: dict[str, Any] = {
            name: str(options[name]) for name in ("access_key_id", "secret_access_key")
        }
        keys["token"] = options.get("token") or options.get("session_token") or None
    elif service == "az" and "sas_key" in options and "account_key" not in options:
        keys = {"sas_token": options["sas_key"]}
    else:
        return options
    return {"credential_provider": _FixedCredentials(keys), "skip_signature": False} | options


def _google_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """This removes gcsfs's `token`, and its `project`, which only making a bucket needs."""
    options.pop("project", None)
    token = options.pop("token", "google_default")
    if not isinstance(token, str | os.PathLike):
        raise ArgumentError("The storage option 'token' must be a token or a JSON file's path.")
    if (token := os.fspath(token)).endswith(".json"):
        return {"application_credentials": os.path.expanduser(token)}
    return {} if token in ("google_default", "cloud") else {"bearer_token": token}


def _azure_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """This removes `connection_string`."""
    given = options.pop("connection_string", None)
    text = given or os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    found = _parse_connection_string(text)
    account = options.get("account_name")
    if not given and account and account != found.get("account_name", account):
        return {}
    if "sas_key" in options:
        found.pop("account_key", None)
    return found


def _parse_connection_string(text: str) -> dict[str, Any]:
    parts = (part.partition("=") for part in text.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in parts}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        raise ArgumentError(
            "In place of UseDevelopmentStorage=true, give the emulator's full connection string, "
            "with its BlobEndpoint."
        )
    found = {option: fields[name] for name, option in _CONNECTION_STRING.items() if name in fields}
    if (suffix := fields.get("endpointsuffix", _AZURE_SUFFIX)) != _AZURE_SUFFIX:
        if not found.keys() & {"account_name", "endpoint"}:
            raise ArgumentError("A connection string with an EndpointSuffix needs an AccountName.")
        scheme = fields.get("defaultendpointsprotocol", "https").lower()
        found.setdefault("endpoint", f"{scheme}://{found.get('account_name')}.blob.{suffix}")
    if "endpoint" in found:  # The form in which Azure hands out a signature names no account.
        url = urlsplit(found["endpoint"])
        found.setdefault("account_name", url.path.strip("/") or url.netloc.partition(".")[0])
    return found


def _aws_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """This removes `profile`."""
    variables = {n[4:].lower(): v for n, v in os.environ.items() if n.startswith("AWS_") and v}
    defaults = {}
    chosen = options.pop("profile", None)
    name = chosen or variables.get("profile") or variables.get("default_profile")
    profile = _aws_profile(name or "default", variables)
    if "region" in profile and not variables.keys() & _REGIONS:
        defaults["region"] = profile["region"]
    if "endpoint_url" in profile and not any(map(os.environ.get, ENDPOINT_VARIABLES["s3"])):
        defaults["endpoint"] = profile["endpoint_url"]

    given = options if chosen else variables | options
    if any(str(given.get(key)).lower() not in ("none", "false") for key in _AWS_CREDENTIALS):
        return defaults
    is_ambient = not name and "web_identity_token_file" in variables  # obstore takes that up.
    # Sign-on tools also store keys in the profile. Beside a role, keys are another identity's.
    has_keys = "aws_access_key_id" in profile and "role_arn" not in profile
    takes_keys = has_keys and not importlib.util.find_spec("boto3")
    if profile.keys() & _FETCHED_BY and not is_ambient and not takes_keys:
        regions = (source.get(key) for source in (variables, profile, options) for key in _REGIONS)
        provider = ProfileCredentials(name, next(filter(None, regions), "us-east-1"), profile)
        return defaults | {"credential_provider": provider, "skip_signature": False}
    if name and "aws_access_key_id" not in profile:
        raise ArgumentError(
            f"The AWS profile {name!r} is missing or holds no access key, role or single sign-on."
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
    profile = {key: value for section in sections for key, value in parser.items(section)}
    services = f"services {profile.get('services')}"
    if "services" in profile and not parser.has_section(services):
        raise ArgumentError(f"The AWS profile {name!r} needs the section [{services}].")
    # Settings for S3 alone are nested, and outrank the profile's own.
    for nested in (profile.get("s3", ""), parser.get(services, "s3", fallback="")):
        if match := re.search(r"^\s*endpoint_url\s*=\s*(\S+)", nested, re.MULTILINE):
            profile["endpoint_url"] = match[1]
    return profile
