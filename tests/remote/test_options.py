"""URLs, storage_options, the environment, and keeping credentials to ourselves."""

import base64
import logging
import pickle
import socket
import threading
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from numpy.testing import assert_array_equal
from support.arrays import counting, stored
from support.loopback import Reply
from support.remote import QUICK, create
from support.servers import ACCESS_KEY, SECRET_KEY

import shardwise as sw
from shardwise.errors import ArgumentError, StoreError

VALUES = counting((8, 8))


def test_the_environment_is_enough_and_does_not_pickle(s3_env, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    data = pickle.dumps(sw.create_array(s3_env.url, data=VALUES))
    assert SECRET_KEY.encode() not in data
    assert_array_equal(pickle.loads(data)[...], VALUES)


def test_options_outrank_the_environment(s3, http_server, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, http_server.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert_array_equal(create(s3, VALUES)[...], VALUES)
    assert not http_server.requests


@pytest.mark.parametrize("name", ["AWS_SESSION_TOKEN", "AWS_SKIP_SIGNATURE"])
def test_keys_are_not_mixed_with_those_of_the_environment(proxied_s3, monkeypatch, name):
    monkeypatch.setenv(name, "true")
    assert_array_equal(create(proxied_s3, VALUES)[...], VALUES)
    assert not any("x-amz-security-token" in r.headers for r in proxied_s3.proxy.requests)


@pytest.mark.parametrize("name", ["token", "aws_session_token"])
def test_a_session_token_goes_with_its_keys(http_server, tmp_path, name):
    stored(tmp_path / "bucket" / "a", VALUES)
    options = {"endpoint": http_server.url, "key": "a", "secret": "b", name: "mine"}
    sw.open("s3://bucket/a", storage_options=options)
    assert http_server.requests[0].headers["x-amz-security-token"] == "mine"


def test_opening_again_finds_renewed_keys(s3, tmp_path, monkeypatch):
    create(s3, VALUES)
    file, options = tmp_path / "credentials", {"endpoint": s3.endpoint, "profile": "lab"}
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    text = f"[lab]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = "
    file.write_text(f"{text}expired")
    with pytest.raises(StoreError, match="403"):
        sw.open(s3.url, storage_options=options)
    file.write_text(text + SECRET_KEY)
    assert_array_equal(sw.open(s3.url, storage_options=options)[...], VALUES)


@pytest.mark.parametrize("timeout", [0.05, "0.05", "50ms", timedelta(milliseconds=50)])
def test_a_timeout_is_seconds_or_has_a_unit(http_server, timeout):
    ended = threading.Event()
    http_server.fault = lambda request: ended.wait(20) and "cut"
    options = {"timeout": timeout, "retry_timeout": 60, "max_retries": 0}
    with pytest.raises(StoreError, match="TimedOut"):
        sw.open(f"{http_server.url}/a", storage_options=options)
    ended.set()


def test_google_takes_the_options_of_gcsfs(google, tmp_path):
    options = {"endpoint_url": google.url, "project": "lab", "token": "mine"}
    sw.create_array(google.location, data=VALUES, storage_options=options)
    assert google.requests[-1].headers["Authorization"] == "Bearer mine"
    sw.open(google.location, storage_options=google.options | {"token": "google_default"})
    missing = {"token": tmp_path / "key.json", "anon": True}
    with pytest.raises(ArgumentError, match=r"key\.json"):
        sw.open(google.location, storage_options=options | missing)


def test_azure_variables_do_not_outrank_a_signature_or_another_account(
    azure, http_server, monkeypatch
):
    sw.create_array(azure.location, data=VALUES, storage_options=azure.options)
    text = f"AccountName=account;AccountKey={azure.key};BlobEndpoint={azure.url}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", azure.key)
    sw.open(azure.location, storage_options={"sas_token": "?sv=1&sig=mine"})
    assert azure.requests[-1].query == {"sv": "1", "sig": "mine"}
    assert "Authorization" not in azure.requests[-1].headers

    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", http_server.url)
    with pytest.raises(FileNotFoundError):
        sw.open(azure.location, storage_options={"account_name": "other", "anon": True})


def test_options_as_other_tools_and_a_command_line_spell_them(s3):
    create(s3, VALUES)
    keys = {"key": ACCESS_KEY, "secret": SECRET_KEY}
    provided = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "expires_at": None}
    for options in (
        keys | {"anon": False, "client_kwargs": {"endpoint_url": f"{s3.endpoint}/"}},
        keys | {"endpoint-url": s3.endpoint, "timeout": "5m 1s", "max_retries": "2", "token": None},
        {"config": s3.options, "client_options": {"allow_http": True}, "retry_config": QUICK},
        s3.options | {"secret_access_key": f"{SECRET_KEY}\n", "access_key_id": f"{ACCESS_KEY}\r\n"},
        {"endpoint": s3.endpoint, "credential_provider": lambda: provided},
        s3.environment,
    ):
        assert_array_equal(sw.open(s3.url, storage_options=options)[...], VALUES)


def test_aws_profiles(s3, tmp_path, monkeypatch):
    create(s3, VALUES)
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    (tmp_path / "credentials").write_text(f"[lab]\n{keys}")
    (tmp_path / "config").write_text("[profile lab]\nregion = eu-west-1\n[profile sso]\nsso = a\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.endpoint)
    assert sw.open(s3.url, storage_options={"profile": "lab"}).shape == (8, 8)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert sw.open(s3.url).shape == (8, 8)
    with pytest.raises(ArgumentError, match="'sso' is missing or holds no access key"):
        sw.open(s3.url, storage_options={"profile": "sso"})


def test_azure_takes_a_connection_string_and_a_signature_in_the_url(azure):
    text = f"AccountName=account;AccountKey={azure.key};BlobEndpoint={azure.url};"
    sw.create_array(azure.location, data=VALUES, storage_options={"connection_string": text})
    url = "abfss://bucket@account.dfs.core.windows.net/data.zarr?sv=1&sig=a%2Bsignature"
    array = sw.open(url, storage_options={"endpoint": azure.url})
    assert azure.requests[-1].query["sig"] == "a+signature"
    assert "signature" not in repr(array)


def test_public_data_is_read_without_a_signature(http_server, tmp_path):
    stored(tmp_path / "bucket" / "a", VALUES)
    array = sw.open("s3://bucket/a", storage_options={"anon": "True", "endpoint": http_server.url})
    assert_array_equal(array[...], VALUES)
    assert not any("Authorization" in request.headers for request in http_server.requests)


def test_missing_credentials_say_how_to_read_public_data(http_server):
    options = {"endpoint": http_server.url, "metadata_endpoint": http_server.url}
    http_server.fault = lambda request: 404
    with pytest.raises(StoreError, match=r"no credentials.*anon=True"):
        sw.open("s3://bucket/a", storage_options=options)


@pytest.mark.parametrize("issuer", ["instance", "container"])
def test_absent_credentials_are_not_absent_shards(s3_env, http_server, monkeypatch, path, issuer):
    """A worker on a machine without a role gets 404 from the service that issues keys."""
    options = {"metadata_endpoint": http_server.url, "max_retries": 0}
    create(s3_env, VALUES)
    sent = pickle.dumps(sw.open(s3_env.url, "r+", storage_options=options))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    if issuer == "container":
        path.write_text("token")
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(path))
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{http_server.url}/keys")
    http_server.fault = lambda request: Reply(200, {}, b"token") if request.method == "PUT" else 404
    array = pickle.loads(sent)
    for attempt in (lambda: array[0, 0], lambda: array[...], lambda: array.__setitem__(..., 0)):
        with pytest.raises(StoreError, match="no credentials"):
            attempt()


def test_a_provider_that_fails_is_not_an_absent_shard(s3):
    def provider():
        if failures:
            raise failures[0]
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        return keys | {"expires_at": datetime.now(UTC)}

    create(s3, VALUES)
    failures, options = [], {"endpoint": s3.endpoint, "credential_provider": provider}
    array = sw.open(s3.url, storage_options=options)
    failures.append(FileNotFoundError("status code: 404"))
    with pytest.raises(StoreError, match="no credentials"):
        array[0, 0]


def test_the_wrong_region_is_named(proxied_s3):
    proxied_s3.proxy.fault = lambda request: 301
    with pytest.raises(StoreError, match="AWS_REGION"):
        sw.open(proxied_s3.url, storage_options=proxied_s3.options)


def test_a_server_that_is_down_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/a"
        with pytest.raises(StoreError, match=f"{url}/zarr.json.*Connection refused"):
            sw.open(url, storage_options=QUICK)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("s3://bucket/a", {"acess_key": "x"}, "acess_key"),
        ("s3://bucket/a", {"max_retries": "many"}, "max_retries"),
        ("s3://bucket/a", {"timeout": "soon"}, "soon"),
        ("s3://bucket/a", {"endpoint": "{host}"}, "http"),
        ("s3://bucket/a", {"endpoint": "http://{host}/a b"}, "endpoint"),
        ("s3://bucket/a", {"access_key_id": "hidden\nkey"}, "access_key_id"),
        ("s3://bucket/a/../../b", {}, "outside"),
        ("s3:///a", {}, "s3://bucket/path"),
        ("s3://my bucket/a", {}, "s3://bucket/path"),
        ("s3://me:hidden@bucket/a", {}, "storage_options"),
        ("http://me:hidden@{host}x/a", {}, "host:port"),
        ("http://{host}/a", {}, "does not apply to a web server"),
        ("ftp://me:hidden@{host}/a", {}, "ftp://"),
    ],
)
def test_bad_urls_and_options_are_refused_before_any_request(http_server, url, options, words):
    usual = {"endpoint": http_server.url, "key": "key", "secret": "hidden"}
    host = http_server.url.removeprefix("http://")
    options = {name: value.format(host=host) for name, value in options.items()}
    with pytest.raises(ArgumentError, match=words) as raised:
        sw.open(url.format(host=host), storage_options=usual | options)
    assert "hidden" not in told(raised.value)
    assert not http_server.requests


def told(error):
    """All that an error and those behind it say, even those that a traceback leaves out."""
    text = "".join(traceback.format_exception_only(error)) + repr(error)
    return text + (told(error.__context__) if error.__context__ else "")


@pytest.mark.parametrize("status", [400, 403, 404, 416, 500, "cut"])
@pytest.mark.parametrize("service", ["s3", "s3 variables", "gs", "az", "http"])
def test_credentials_never_show(http_server, tmp_path, monkeypatch, caplog, capfd, service, status):
    stored(tmp_path / "bucket" / "a", VALUES)
    server = http_server.url
    keys = {"key": "hidden-id", "secret": "hidden-key", "token": "hidden-token"}
    url, options = {
        "s3": ("s3://bucket/a", keys | {"endpoint": server}),
        "s3 variables": ("s3://bucket/a", {"endpoint": server}),
        "gs": ("gs://bucket/a", {"base_url": server, "bearer_token": "hidden-token"}),
        "az": ("az://bucket/a?sig=hidden", {"endpoint": server, "account_name": "account"}),
        "http": (f"{server.replace('//', '//me:hidden@')}/bucket/a?token=hidden", {}),
    }[service]
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, f"hidden-{len(name)}")
    caplog.set_level(logging.DEBUG)
    options |= {"max_retries": 0}
    array = sw.open(url, storage_options=options)

    def echo(request):
        body = f"<Error><Code>Oops</Code>{request.target} {request.headers}</Error>"
        return status if status == "cut" else Reply(status, {}, body.encode())

    http_server.fault = echo
    with pytest.raises(sw.ShardwiseError, match="bucket/a") as raised:
        sw.open(url, storage_options=options)
    store = array._stored.store
    shown = [array, store, vars(store), vars(store._connection)]
    text = repr(shown) + told(raised.value) + caplog.text + str(capfd.readouterr())
    assert "hidden" not in text
    assert base64.b64encode(b"me:hidden").decode() not in text


def test_a_login_a_query_and_headers_reach_a_web_server(http_server, path):
    stored(path, VALUES)
    url = http_server.url_of(path).replace("//", "//me:p%40ss@")
    sw.open(f"{url}/?token=a%2Fb", storage_options={"headers": {"X-Lab": "7"}})[0, 0]
    for request in http_server.requests:
        assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
        assert (request.query, request.headers["X-Lab"]) == ({"token": "a/b"}, "7")
    assert len(http_server.requests) > 1
