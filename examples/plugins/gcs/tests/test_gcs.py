"""The plugin, found through its entry point, against the imitation in conftest.py."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gradientmail as gm
import gradientmail_gcs
from gradientmail.errors import ConfigurationError, MailboxError
from gradientmail.testing import MailboxSuite


class TestGcs(MailboxSuite):
    @pytest.fixture
    def connect(self):
        return lambda: gm.open_mailbox("gs://bucket/run")


def test_two_learners_train_through_it(cloud_storage):
    subprocess.run([sys.executable, "-m", "gradientmail", "demo", "gs://bucket/run"], check=True)
    assert {key.partition("/")[0] for key in cloud_storage.written} == {"run"}
    assert not cloud_storage.objects, "the demo removes its run"


def test_a_missing_bucket_is_not_a_missing_key():
    with pytest.raises(MailboxError, match="bucket does not exist"):
        gm.open_mailbox("gs://mistyped/run").get_sync("key")


def test_a_damaged_key_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", '"hunter2"')
    with pytest.raises(ConfigurationError, match="credentials cannot be read") as caught:
        gm.open_mailbox("gs://bucket/run")
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


def test_it_imports_only_public_names():
    imported = [
        f"{node.module}.{name.name}"
        for path in Path(gradientmail_gcs.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
    ]
    assert "gradientmail_s3.ObjectStoreMailbox" in imported
    assert [name for name in imported if "._" in name] == []
