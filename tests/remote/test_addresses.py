"""Settings that name a server. No request is made."""

import os

import pytest

from shardwise.stores.remote.options import ENVIRONMENT_PREFIXES, store_arguments
from shardwise.stores.remote.settings import parse_location

LOCAL, AZURE = "http://127.0.0.1:9000", "https://acct.blob.example.test"


@pytest.mark.parametrize(
    ("url", "options", "endpoint"),
    [
        ("s3://b/a", {"profile": "lab"}, LOCAL),
        (
            "az://b/a",
            {"connection_string": f"BlobEndpoint={LOCAL}/"},
            LOCAL,
        ),
        (
            "az://b/a",
            {"connection_string": "accountname=acct;EndpointSuffix=example.test"},
            AZURE,
        ),
        ("abfss://b@acct.dfs.example.test/a", {"sas_key": "sig=x"}, AZURE),
    ],
)
def test_a_setting_that_names_a_server_is_honoured(tmp_path, monkeypatch, url, options, endpoint):
    for name in [name for name in os.environ if name.startswith(ENVIRONMENT_PREFIXES)]:
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text(
        "[profile lab]\naws_access_key_id = a\naws_secret_access_key = b\nservices = own\n"
        f"[services own]\ns3 =\n  endpoint_url = {LOCAL}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    assert endpoint in store_arguments(parse_location(url, options)[0])["config"].values()
