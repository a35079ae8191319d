"""Fixtures for servers on the loopback interface."""

import http.client
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest

from support.loopback import Proxy, WebServer

ACCESS_KEY, SECRET_KEY = "shardwise-access-key", "shardwise-secret-key"


@dataclass
class S3:
    """A fresh place in the bucket `bucket` of a real S3 server."""

    url: str
    endpoint: str
    proxy: Proxy | None = None

    @property
    def options(self):
        """For `storage_options`. obstore's S3Store takes the same as keywords."""
        return {
            "endpoint": self.endpoint,
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
            "region": "us-east-1",
        }

    @property
    def environment(self):
        """The same as AWS_* variables."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def obstore(self):
        """An independent client whose root is `url`."""
        from obstore.store import S3Store

        return S3Store.from_url(self.url, client_options={"allow_http": True}, **self.options)

    def keys(self):
        return sorted(item["path"] for item in self.obstore().list().collect())


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The port of a MinIO server that has the bucket `bucket`."""
    if not (program := shutil.which("minio")):
        pytest.skip("MinIO is not on the PATH; conda-forge has it as minio-server")
    folder = tmp_path_factory.mktemp("minio")
    (folder / "data" / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    environment = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(port):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, "MinIO did not start"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()
    shutil.rmtree(folder)


def _is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@pytest.fixture
def s3(minio, _no_cloud_settings):
    """`s3.url` is empty and new: `sw.create_array(s3.url, storage_options=s3.options, ...)`.

    `s3.environment` holds the AWS_* variables, `s3.keys()` lists what is stored below the URL, and
    `s3.obstore()` is a client for it that is not ours.
    """
    return S3(f"s3://bucket/{uuid.uuid4().hex}", f"http://127.0.0.1:{minio}")


@pytest.fixture
def s3_env(s3, monkeypatch):
    """`s3`, with its AWS_* variables set, so that `s3_env.url` needs no options."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture
def proxied_s3(s3, minio):
    """`s3` behind `proxied_s3.proxy`, which counts requests and adds faults (`loopback.Server`)."""
    with Proxy(minio) as proxy:
        yield S3(s3.url, proxy.url, proxy)


@pytest.fixture
def http_server(tmp_path):
    """A web server for `tmp_path`: `sw.open(http_server.url_of(path))`.

    It counts requests and adds faults; see `Server` and `WebServer` in `loopback`.
    """
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture
def _no_cloud_settings(monkeypatch):
    """Keep a developer's own accounts and endpoints out of the tests."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
