"""``hf://`` against an imitation of the gateway: a namespace before the bucket, and redirects."""

import threading

import pytest

import gradientmail as gm
from gradientmail import inspection
from gradientmail.errors import ConfigurationError, MailboxError
from support.runs import contents, join, loaded, model, train
from support.servers import BUCKET


@pytest.fixture
def gateway(moto_server, monkeypatch):
    """Gives the paths that were asked of the download network."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    s3, downloads = create_backend_app("s3"), []

    def app(request, respond):
        _, first, rest = request["PATH_INFO"].split("/", 2)
        if first == "team" and request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]:
            respond("302 Found", [("Location", f"/cdn/{rest}"), ("Content-Length", "0")])
            return []
        if first not in ("team", "cdn"):
            respond("404 Not Found", [])
            return [b"<Error><Code>NoSuchBucket</Code></Error>"]
        if first == "cdn":
            downloads.append(rest)
        for name in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
            request[name] = request[name].removeprefix(f"/{first}")
        return s3(request, respond)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("GRADIENTMAIL_HF_ENDPOINT", f"http://127.0.0.1:{server.port}")
    yield downloads
    server.shutdown()


def test_a_run_lives_in_a_storage_bucket(gateway, moto_server, monkeypatch):
    place = moto_server.new_url()
    url = place.replace("s3://", "hf://buckets/team/")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    with join(arrays := model(), url, overlap_steps=0) as session:
        train(session, arrays, 5)

    assert loaded(url, arrays)["a"].tolist() == [5] * 4
    assert inspection.status(url).url == url
    assert any("/updates/" in path for path in gateway)
    monkeypatch.delenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    assert "manifest.json" in contents(place)


def test_a_wrong_namespace_is_named(gateway):
    with pytest.raises(MailboxError, match=f"hf://buckets/other/{BUCKET}.*does not exist"):
        gm.open_mailbox(f"hf://buckets/other/{BUCKET}").list_sync()


@pytest.mark.parametrize(
    "url", ["hf://team/model", "hf://datasets/team/data/run", "hf://buckets/team", "hf://buckets"]
)
def test_anything_but_a_bucket_is_refused_with_the_right_form(url):
    with pytest.raises(ConfigurationError, match="hf://buckets/NAMESPACE/BUCKET/PREFIX"):
        gm.open_mailbox(url)
