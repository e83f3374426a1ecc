"""The mailboxes against servers: moto, MinIO and Azurite."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from obstore.store import LocalStore, MemoryStore

from gradientmail.errors import MailboxError, MailboxUnavailableError
from gradientmail.mailbox import open_mailbox
from gradientmail.testing.mailboxes import MailboxSuite
from gradientmail_s3 import ObjectStoreMailbox


class TestS3(MailboxSuite):
    @pytest.fixture
    def connect(self, s3_url):
        return lambda: open_mailbox(s3_url)


class TestAzure(MailboxSuite):
    many_objects = 300  # Past one bulk delete. A page holds 5,000, which Azurite is slow to take.

    @pytest.fixture
    def connect(self, azurite_url):
        return lambda: open_mailbox(azurite_url)


class TestAnyObstoreStore(MailboxSuite):
    @pytest.fixture(params=["memory", "local"])
    def connect(self, request, tmp_path):
        store = MemoryStore() if request.param == "memory" else LocalStore(tmp_path)
        return lambda: ObjectStoreMailbox(store, "test://place")


@pytest.fixture(params=["moto", "minio", "azurite"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


def test_a_missing_bucket_never_looks_like_a_missing_key(url):
    mailbox = open_mailbox(url.replace("gradientmail", "mistyped"))
    for request in (
        lambda: mailbox.get_sync("key"),
        lambda: mailbox.put_sync("key", b"x"),
        lambda: mailbox.create_sync("key", b"x"),
        mailbox.list_sync,
    ):
        with pytest.raises(MailboxError, match=r"mistyped.* does not exist. Check its") as caught:
            request()
        assert type(caught.value) is MailboxError


def test_a_prefix_is_kept_apart_from_its_neighbours_whatever_its_characters(url):
    first, tenth = open_mailbox(f"{url}/été 100%+#1"), open_mailbox(f"{url}/été 100%+#10/")
    first.put_sync("a", b"first")
    tenth.put_sync("b", b"tenth")

    assert [entry.key for entry in first.list_sync()] == ["a"]
    keys = {entry.key for entry in open_mailbox(url).list_sync()}
    assert keys == {"été 100%+#1/a", "été 100%+#10/b"}


@pytest.mark.parametrize(
    ("fixture", "variable"),
    [
        ("minio_url", "AWS_ACCESS_KEY_ID"),
        ("minio_url", "AWS_SECRET_ACCESS_KEY"),
        ("azurite_url", "AZURE_STORAGE_ACCOUNT_KEY"),
    ],
)
def test_a_wrong_key_is_final_and_is_not_shown(request, monkeypatch, fixture, variable):
    url, wrong = request.getfixturevalue(fixture), base64.b64encode(b"wrong key").decode()
    monkeypatch.setenv(variable, wrong)
    for attempt in (lambda mailbox: mailbox.get_sync("key"), lambda mailbox: mailbox.list_sync()):
        with pytest.raises(MailboxError, match="credentials") as caught:
            attempt(open_mailbox(url))
        assert type(caught.value) is MailboxError
        assert wrong not in str(caught.value)


def test_the_read_after_a_refused_create_never_fails(minio_url):
    def lose_and_read_back(_):
        mailbox = open_mailbox(minio_url)
        return {
            (mailbox.create_sync("key", bytes(4096)), bytes(mailbox.get_sync("key")))
            for _ in range(50)
        }

    open_mailbox(minio_url).put_sync("key", b"first")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lose_and_read_back, range(6))) == [{(False, b"first")}] * 6


def test_an_outage_is_passing_and_the_same_mailbox_works_after_it(own_minio):
    mailbox = open_mailbox(own_minio.new_url())
    mailbox.put_sync("key", b"before")

    own_minio.stop()
    with pytest.raises(MailboxUnavailableError, match="that the store is up"):
        mailbox.get_sync("key")
    own_minio.start()

    assert mailbox.get_sync("key") == b"before"


def test_a_forked_child_is_refused_and_its_exit_leaves_the_parent_working(minio_url):
    # MinIO, because it keeps connections open, and those are what a child could break.
    script = """
import gc, os, sys
from gradientmail.errors import MailboxError
from gradientmail.mailbox import open_mailbox

mailbox, other = open_mailbox(sys.argv[1]), open_mailbox(sys.argv[1])
for each in (mailbox, other):
    each.put_sync("key", b"x")
del each
if os.fork() == 0:
    for attempt in (lambda: mailbox, lambda: open_mailbox(sys.argv[1])):
        try:
            attempt().get_sync("key")
        except MailboxError as error:
            print(error)
    del mailbox
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
for _ in range(5):
    assert mailbox.get_sync("key") == other.get_sync("key") == b"x"
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, minio_url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("'spawn'") == 2


def test_a_child_forked_before_any_request_may_use_the_mailbox(moto_url):
    script = """
import os, sys
from gradientmail.mailbox import open_mailbox

mailbox = open_mailbox(sys.argv[1])
if os.fork() == 0:
    mailbox.put_sync("key", b"x")
    os._exit(0)
os.wait()
assert mailbox.get_sync("key") == b"x"
"""
    subprocess.run([sys.executable, "-c", script, moto_url], check=True, timeout=60)


def test_only_the_process_that_used_a_store_frees_it():
    script = """
import os, weakref
from obstore.store import MemoryStore
from gradientmail_s3 import ObjectStoreMailbox

store = MemoryStore()
mailbox, store = ObjectStoreMailbox(store, "test://"), weakref.ref(store)
mailbox.put_sync("key", b"x")
child = os.fork() == 0
del mailbox
if child:
    os._exit(store() is None)
assert os.wait()[1] == 0 and store() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
