"""AWS profiles whose keys come from a service. Every endpoint is on the loopback interface."""

import hashlib
import json
import sys

import pytest
from support.arrays import counting
from support.loopback import Reply, Server
from support.remote import create
from support.servers import ACCESS_KEY, SECRET_KEY

import shardwise as sw

pytest.importorskip("boto3")

START = "https://start.example.test"
KEYS = "aws_access_key_id = own\naws_secret_access_key = own-secret\n"
ROLE = "role_arn = arn:aws:iam::123456789012:role/lab\n"
SSO = f"sso_start_url = {START}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = a\n"
PROFILES = {
    "role": f"[profile lab]\n{ROLE}source_profile = own\n[profile own]\n{KEYS}",
    "role beside its keys": f"[profile lab]\n{ROLE}source_profile = lab\n{KEYS}",
    "sso": f"[profile lab]\n{SSO}",
    "default sso": f"[default]\n{SSO}",
}


class Issuer(Server):
    """Answers for STS and for single sign-on with the keys of the S3 server."""

    def respond(self, request):
        if request.method == "GET":
            keys = {"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY, "sessionToken": ""}
            body = json.dumps({"roleCredentials": keys | {"expiration": 4e12}})
        else:
            body = (
                "<AssumeRoleResponse><AssumeRoleResult><Credentials>"
                f"<AccessKeyId>{ACCESS_KEY}</AccessKeyId><SessionToken></SessionToken>"
                f"<SecretAccessKey>{SECRET_KEY}</SecretAccessKey>"
                "<Expiration>2099-01-01T00:00:00Z</Expiration>"
                "</Credentials></AssumeRoleResult></AssumeRoleResponse>"
            )
        return Reply(200, {}, body.encode())


@pytest.fixture
def issuer(s3, tmp_path, monkeypatch):
    create(s3, counting((8, 8)))
    with Issuer() as server:
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
        yield server


@pytest.mark.parametrize("kind", PROFILES)
def test_boto3_fetches_the_keys_once(issuer, s3, tmp_path, kind):
    (tmp_path / "config").write_text(PROFILES[kind])
    token = {"accessToken": "token", "expiresAt": "2099-01-01T00:00:00Z"}
    (tmp_path / f"{hashlib.sha1(START.encode()).hexdigest()}.json").write_text(json.dumps(token))
    options = {} if kind.startswith("default") else {"profile": "lab"}
    for _ in range(2):
        assert sw.open(s3.url, storage_options=options)[0, 0] == 1
    assert len(issuer.requests) == 1


@pytest.mark.parametrize(("kind", "message"), [("role", "AccessDenied"), ("sso", "aws sso login")])
def test_a_profile_that_gives_no_keys_is_named(issuer, s3, tmp_path, kind, message):
    (tmp_path / "config").write_text(PROFILES[kind])
    denial = b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
    issuer.fault = lambda request: Reply(403, {}, denial)
    with pytest.raises(sw.ShardwiseError, match=f"(?s)'lab' gave no credentials.*{message}"):
        sw.open(s3.url, storage_options={"profile": "lab"})


def test_only_such_profiles_need_boto3(issuer, s3, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    others = f"[profile plain]\n{keys}[profile both]\n{SSO}{keys}"
    (tmp_path / "config").write_text(PROFILES["role beside its keys"] + others)
    monkeypatch.setitem(sys.modules, "boto3", None)
    for name in ("plain", "both"):
        assert sw.open(s3.url, storage_options={"profile": name}).shape == (8, 8)
    with pytest.raises(ImportError, match=r"\[aws\]"):
        sw.open(s3.url, storage_options={"profile": "lab"})
