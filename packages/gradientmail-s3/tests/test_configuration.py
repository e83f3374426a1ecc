"""Locations, endpoints, regions and credentials, from arguments, variables and profiles."""

import json
import os
import sys
import traceback

import pytest

from gradientmail.errors import ConfigurationError, MailboxError, MailboxUnavailableError
from gradientmail.mailbox import open_mailbox
from gradientmail_s3 import AzureMailbox, S3Mailbox
from support.runs import wait_until

SECRET = "hunter2"


@pytest.fixture
def no_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)


@pytest.fixture
def no_boto3(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda *lines: (tmp_path / "config").write_text("\n".join(lines))


def signer(server, mailbox):
    """The key id and the region that a request was signed with."""
    mailbox.put_sync("key", b"x")
    scope = server.requests[-1].headers["Authorization"].partition("Credential=")[2].split("/")
    return scope[0], scope[2]


def refusal(kind, words, call):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))
    assert caught.value.__context__ is None
    return caught.value


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("S3://bucket/Run/", "s3://bucket/Run"),
        (" s3://bucket/my runs/été\n", "s3://bucket/my runs/été"),
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/", "s3://bucket"),
        ("AZ://container/run/", "az://container/run"),
    ],
)
def test_a_url_opens_as_it_is_typed(typed, url):
    mailbox = open_mailbox(typed)
    assert mailbox.url == url
    assert repr(mailbox) == f"{type(mailbox).__name__}({url!r})"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (f"s3://me:{SECRET}@bucket/run", "no user, password"),
        (f"s3://me:a/{SECRET}@bucket/run", "no user, password"),
        (f"s3://bucket/run?X-Amz-Signature={SECRET}", "or query"),
        (f"az://container/run?sig={SECRET}", "or query"),
        ("s3://127.0.0.1:9000/bucket", "endpoint in the environment"),
        ("s3://", "bucket's name"),
        ("s3:///run", "bucket's name"),
        ("s3://bucket/a//b", "without '//'"),
        ("s3://bucket/../b", "without '//'"),
    ],
)
def test_a_malformed_url_is_refused_without_being_repeated(url, words):
    refusal(ConfigurationError, words, lambda: open_mailbox(url))


def test_a_url_given_as_the_bucket_points_to_open_mailbox():
    refusal(ConfigurationError, "open_mailbox", lambda: S3Mailbox("s3://bucket/run"))


@pytest.mark.parametrize("mailbox", [S3Mailbox, AzureMailbox])
@pytest.mark.parametrize(
    "endpoint",
    [
        f"http://me:{SECRET}@127.0.0.1:9000",
        f"http://127.0.0.1:9000/?sig={SECRET}",
        "127.0.0.1:9000",
        "http://127.0.0.1:99999",
        "http://127.0.0.1 :9000",
    ],
)
def test_a_malformed_endpoint_is_refused_without_being_repeated(mailbox, endpoint):
    refusal(ConfigurationError, "must look like", lambda: mailbox("bucket", endpoint_url=endpoint))


@pytest.mark.parametrize(
    ("url", "name", "value", "words"),
    [
        ("s3://bucket", "AWS_ACCESS_KEY_ID", f"{SECRET}\r", "AWS_ACCESS_KEY_ID holds a line end"),
        ("s3://bucket", "AWS_SECRET_ACCESS_KEY", "", "Set AWS_SECRET_ACCESS_KEY too"),
        ("s3://bucket", "AWS_REGION", "US East", "such as 'eu-west-1'"),
        ("s3://bucket", "AWS_CHECKSUM_ALGORITHM", SECRET, "invalid value"),
        ("az://container", "AZURE_STORAGE_ACCOUNT_NAME", "", "Set AZURE_STORAGE_ACCOUNT_NAME"),
        ("az://container", "AZURE_STORAGE_ACCOUNT_KEY", f"{SECRET}!", "copied whole"),
    ],
)
def test_a_bad_variable_is_refused_at_once(monkeypatch, url, name, value, words):
    monkeypatch.setenv(name, value)
    refusal(ConfigurationError, words, lambda: open_mailbox(url))


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"])
def test_arguments_come_before_the_environment(server, monkeypatch, name):
    monkeypatch.setenv(name, os.environ["AWS_METADATA_ENDPOINT"])  # The port that refuses.
    mailbox = S3Mailbox("bucket", region="auto", endpoint_url=f"{server.endpoint}/")
    assert signer(server, mailbox)[1] == "auto"


def test_an_http_endpoint_needs_no_further_setting(server, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    assert signer(server, S3Mailbox("bucket"))[0] == os.environ["AWS_ACCESS_KEY_ID"]


def test_a_profile_gives_its_key_and_region_and_the_endpoint_is_kept(
    server, no_keys, configure, monkeypatch
):
    configure(
        "[profile lab]", "region=eu-west-3", "aws_access_key_id=LAB", "aws_secret_access_key=x"
    )
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert signer(server, S3Mailbox("bucket")) == ("LAB", "eu-west-3")


def test_a_profile_argument_comes_before_the_environments_key(server, configure):
    configure("[profile lab]", "aws_access_key_id=LAB", "aws_secret_access_key=x")
    assert signer(server, S3Mailbox("bucket", profile="lab"))[0] == "LAB"


@pytest.mark.parametrize(
    "form", ["endpoint_url={}", "services=x\n[services x]\ns3=\n endpoint_url={}"]
)
def test_a_profile_gives_its_endpoint(server, configure, monkeypatch, form):
    configure("[default]", form.format(server.endpoint))
    # Were the profile ignored, obstore would fall back on this, and not on the real S3.
    closed = os.environ["AWS_METADATA_ENDPOINT"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed)
    monkeypatch.setattr("gradientmail_s3._s3._first", lambda *names: None)
    assert signer(server, S3Mailbox("bucket"))[0] == os.environ["AWS_ACCESS_KEY_ID"]


def test_temporary_credentials_from_a_process_carry_their_token(
    server, no_keys, configure, tmp_path
):
    given = {"Version": 1, "AccessKeyId": "TEMP", "SecretAccessKey": "x", "SessionToken": "token"}
    (tmp_path / "given").write_text(json.dumps(given))
    configure("[default]", f"credential_process=cat {tmp_path / 'given'}")
    assert signer(server, S3Mailbox("bucket"))[0] == "TEMP"
    assert server.requests[-1].headers["X-Amz-Security-Token"] == "token"


@pytest.fixture
def store_key(tmp_path, monkeypatch, no_keys):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    return lambda key: file.write_text(
        f"[default]\naws_access_key_id={key}\naws_secret_access_key=x"
    )


def test_credentials_that_are_refreshed_in_their_file_are_taken_up(server, store_key):
    store_key("FIRST")
    mailbox = S3Mailbox("bucket")
    assert signer(server, mailbox)[0] == "FIRST"
    store_key("SECOND")

    wait_until(lambda: signer(server, mailbox)[0] == "SECOND", pause=0.1)


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidAccessKeyId"])
def test_a_profiles_key_that_stops_working_is_waited_for_and_a_wrong_one_is_not(
    server, store_key, code
):
    store_key("KEY")
    signer(server, worked := S3Mailbox("bucket"))
    server.status, server.body = 403, f"<Error><Code>{code}</Code></Error>".encode()

    for mailbox, kind in (worked, MailboxUnavailableError), (S3Mailbox("bucket"), MailboxError):
        assert type(refusal(MailboxError, "credentials", mailbox.list_sync)) is kind


@pytest.mark.parametrize("said_by", ["argument", "variable", "profile"])
@pytest.mark.parametrize("host", ["localhost", "bucket.localhost"])
def test_virtual_hosted_requests_name_the_bucket_in_the_host(
    server, configure, monkeypatch, said_by, host
):
    # The server is the proxy too, so that no name has to be resolved.
    for name, value in {"http_proxy": server.endpoint, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}:{server.server_port}")
    configure(
        "[default]",
        "aws_access_key_id=A",
        "aws_secret_access_key=x",
        "s3=",
        " addressing_style=virtual",
    )
    if said_by == "variable":
        monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    arguments = {"argument": {"virtual_hosted": True}, "profile": {"profile": "default"}}
    S3Mailbox("bucket", "run", **arguments.get(said_by, {})).put_sync("key", b"x")

    assert server.requests[-1].path == f"http://bucket.localhost:{server.server_port}/run/key"


def test_virtual_hosted_addressing_of_a_numeric_address_is_refused():
    refusal(ConfigurationError, "numeric address", lambda: S3Mailbox("b", virtual_hosted=True))


def test_a_failing_credential_process_is_named_without_its_output(server, no_keys, configure):
    configure("[default]", f"credential_process=sh -c 'echo {SECRET} >&2; exit 1'")
    refusal(MailboxError, "'default' gave no credentials", S3Mailbox("bucket").list_sync)


def test_sso_without_a_login_says_to_log_in(server, no_keys, configure, monkeypatch):
    configure(
        "[default]",
        f"sso_start_url={server.endpoint}",
        "sso_region=us-east-1",
        "sso_account_id=1",
        "sso_role_name=trainer",
    )
    error = refusal(MailboxError, "aws sso login", S3Mailbox("bucket").list_sync)
    assert type(error) is MailboxError


def test_an_unknown_profile_is_named(no_keys):
    refusal(ConfigurationError, "no AWS profile 'lab'", lambda: S3Mailbox("bucket", profile="lab"))


def test_no_credentials_at_all_says_what_to_set(server, no_keys):
    refusal(MailboxError, "Set AWS_ACCESS_KEY_ID", S3Mailbox("bucket").list_sync)
    assert server.requests == []


def test_without_boto3_a_profile_asks_for_it(no_keys, no_boto3, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "lab")
    refusal(ConfigurationError, "need boto3", lambda: S3Mailbox("bucket"))


def test_without_boto3_a_disabled_metadata_service_is_not_asked(no_keys, no_boto3):
    refusal(ConfigurationError, "No AWS credentials", lambda: S3Mailbox("bucket"))


def test_without_boto3_a_silent_metadata_service_means_no_credentials(
    server, no_keys, no_boto3, monkeypatch
):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.endpoint)
    server.status = None
    error = refusal(MailboxError, "no credentials were found", S3Mailbox("bucket").list_sync)
    assert type(error) is MailboxError
    assert server.requests[0].path == "/latest/api/token"
