"""Locations as people type them."""

from pathlib import Path

import pytest

from gradientmail.errors import ConfigurationError, MissingPluginError
from gradientmail.mailbox import open_mailbox
from gradientmail.mailbox.memory import MemoryMailbox


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["run", "my runs/été 1", "what? #1"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda path, name: path,
        lambda path, name: str(path),
        lambda path, name: f"{path}/",
        lambda path, name: name,
        lambda path, name: f"./{name}",
        lambda path, name: f"~/{name}",
        lambda path, name: Path("~", name),
        lambda path, name: path.as_uri(),
        lambda path, name: f"file://{path}/",
        lambda path, name: f" FILE://{path}\n",
        lambda path, name: f"file:{path}",
        lambda path, name: f"file://localhost{path}",
        lambda path, name: f"file://~/{name}",
        lambda path, name: f"file://./{name}",
    ],
)
def test_every_spelling_of_a_folder_opens_it_and_writes_nothing(tmp_path, name, spell):
    assert open_mailbox(spell(tmp_path / name, name)).url == str(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_relative_folder_stays_put_when_the_process_moves(tmp_path, monkeypatch):
    mailbox = open_mailbox("run")
    monkeypatch.chdir(tmp_path.parent)
    mailbox.put_sync("key", b"x")
    assert (tmp_path / "run" / "key").exists()


def test_a_plain_path_is_not_percent_decoded(tmp_path):
    assert open_mailbox("top%20k").url == str(tmp_path / "top%20k")


def test_a_mailbox_passes_through():
    mailbox = MemoryMailbox()
    assert open_mailbox(mailbox) is mailbox


def test_one_name_in_memory_is_one_mailbox():
    assert open_mailbox("memory://one") is open_mailbox("MEMORY://one/")
    assert open_mailbox("memory://one") is not open_mailbox("memory://two")


def test_an_unknown_scheme_lists_the_known_ones_and_not_the_password():
    with pytest.raises(MissingPluginError, match=r"ftp://.*file, .*memory") as caught:
        open_mailbox("ftp://me:hunter2@127.0.0.1/run")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("", "empty string"),
        ("  ", "empty string"),
        (None, "not NoneType"),
        (b"s3://me:hunter2@bucket", "not bytes"),
        (Path("s3://bucket/run"), "a Path drops the second slash"),
        ("'s3://bucket/run'", "without quotes"),
        ("file://runs/first", "three slashes"),
        ("file://me:hunter2@localhost/run", "three slashes"),
        ("file://", "three slashes"),
        ("~no-such-user/run", "unknown user"),
        ("a\0b", "NUL"),
    ],
)
def test_what_is_no_location_is_refused_with_the_cure(location, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        open_mailbox(location)
    assert "hunter2" not in str(caught.value)
