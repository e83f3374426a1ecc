import os
import subprocess
import sys

import pytest

import gradientmail as gm
from support.runs import contents, join, model


def test_the_demo_passes_on_a_bucket_and_cleans_up(s3_url):
    command = [sys.executable, "-m", "gradientmail", "demo", s3_url.replace("s3:", "S3:") + "/"]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert contents(s3_url) == {}


def test_a_wrong_bucket_is_named(s3_url):
    with pytest.raises(gm.GradientMailError, match="no-such-bucket"):
        join(model(), "s3://no-such-bucket/run")


def test_a_wrong_key_is_refused_and_not_shown(minio_url, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    with pytest.raises(gm.GradientMailError, match=r"(?i)key") as caught:
        join(model(), minio_url)

    assert "the-wrong-secret" not in f"{caught.getrepr(chain=True, style='native')}{caplog.text}"


def test_no_credential_is_stored_logged_or_shown(minio_url, caplog):
    secrets = [os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    with caplog.at_level("DEBUG"), join(model(), minio_url, overlap_steps=0) as session:
        for _ in range(5):
            session.step()
        shown = f"{session!r}{vars(session)}{contents(minio_url)}{caplog.text}"

    assert [secret for secret in secrets if secret in shown] == []
