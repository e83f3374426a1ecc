import resource
import shutil

import numpy as np
import pytest

import gradientmail as gm
from gradientmail import inspection
from gradientmail.errors import ConfigurationError, DivergedError, MailboxError
from gradientmail.mailbox.memory import MemoryMailbox
from support.runs import as_bytes, harmed, in_parallel, join, loaded, train

SETTINGS = {"sync_every": 2, "fragments": 2, "overlap_steps": 0, "outer_momentum": 0.5}


def model():
    weights = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    return {"a": weights[0], "b": weights[1], "count": np.array(0)}


class Watched(MemoryMailbox):
    def __init__(self):
        super().__init__()
        self.downloads = []

    async def get(self, key, limit=None):
        if key.startswith(("keyframes/", "updates/")):
            self.downloads.append(key.partition("/")[0])
        return await super().get(key, limit)


def visit(mailbox, spill, steps, learner="solo"):
    """Join, train and leave. Returns the model as it joined, and as it left."""
    arrays = model()
    with join(arrays, mailbox, learner, gm.Options(spill=spill), **SETTINGS) as session:
        joined = as_bytes(arrays)
        train(session, arrays, steps, by=1)
    return joined, as_bytes(arrays)


def files(folder):
    return sorted(folder.rglob("*.safetensors"))


def test_a_node_that_spills_computes_the_same_and_keeps_one_file_for_each_fragment(tmp_path):
    assert visit(MemoryMailbox(), tmp_path, 8) == visit(MemoryMailbox(), None, 8)
    assert len(files(tmp_path)) == 2


def test_a_restart_downloads_only_the_updates_that_it_missed(tmp_path):
    mailbox = Watched()
    _, left = visit(mailbox, tmp_path, 4)
    mailbox.downloads.clear()
    assert visit(mailbox, tmp_path, 0)[0] == left
    assert mailbox.downloads == []

    _, newer = visit(mailbox, None, 1, learner="other")
    mailbox.downloads.clear()
    assert visit(mailbox, tmp_path, 0)[0] == newer != left
    assert mailbox.downloads == ["updates"] * 2


@pytest.mark.parametrize("how", ["truncated", "flipped", "empty", "another type", "swapped"])
def test_a_restart_downloads_anew_what_is_damaged(tmp_path, how):
    mailbox = Watched()
    _, left = visit(mailbox, tmp_path, 4)
    first, second = files(tmp_path)
    data = first.read_bytes()
    other_ways = {
        "empty": b"",
        "another type": data.replace(b"F32", b"I32"),
        "swapped": second.read_bytes(),
    }
    first.write_bytes(other_ways.get(how, harmed(data, how)))
    mailbox.downloads.clear()

    assert visit(mailbox, tmp_path, 0)[0] == left
    assert mailbox.downloads.count("keyframes") == 1
    assert len(files(tmp_path)) == 2 and not first.exists()


def test_files_of_a_history_that_the_log_does_not_have_are_not_used(tmp_path):
    run, spill = tmp_path / "run", tmp_path / "spill"
    visit(run, spill, 2)
    backup = shutil.copytree(run, tmp_path / "backup")
    visit(run, spill, 2)
    assert (
        visit(backup, shutil.copytree(spill, tmp_path / "copy"), 0)[0] == visit(backup, None, 0)[0]
    )

    _, other_history = visit(backup, None, 3)
    assert visit(backup, spill, 0)[0] == other_history


@pytest.mark.parametrize("how", ["truncated", "flipped"])
def test_a_file_that_changes_under_a_node_ends_it_and_does_not_reach_the_run(tmp_path, how):
    mailbox = MemoryMailbox()
    _, left = visit(mailbox, tmp_path, 4)
    arrays = model()
    with (
        pytest.raises(gm.GradientMailError, match=r"spilled file .* has changed"),
        join(arrays, mailbox, options=gm.Options(spill=tmp_path), **SETTINGS) as session,
    ):
        for path in files(tmp_path):
            path.write_bytes(harmed(path.read_bytes(), how))
        train(session, arrays, 4, by=1)

    assert inspection.verify(mailbox).ok
    assert as_bytes(loaded(mailbox, arrays)) == left
    # A flip in the momentum spares the weights, so a sound delta may wait for the next visitor.
    joined, _ = visit(mailbox, tmp_path, 0)
    newest = as_bytes(loaded(mailbox, arrays))
    assert all(joined[name] in (left[name], newest[name]) for name in joined)
    assert inspection.verify(mailbox).ok


def test_a_disk_without_room_gives_an_error_that_names_the_folder_and_loses_no_commit(tmp_path):
    mailbox = MemoryMailbox()
    arrays = model()
    session = join(arrays, mailbox, options=gm.Options(spill=tmp_path), **SETTINGS)
    # The first versions fit under this limit. Those with momentum fail half-way, as on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(gm.GradientMailError, match=r"spill folder .*: File too large"), session:
            train(session, arrays, 4, by=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert [path.name.split(".")[1] for path in files(tmp_path)] == ["0", "0"]
    assert visit(mailbox, tmp_path, 0)[0] == as_bytes(loaded(mailbox, arrays)) != as_bytes(model())


class Refusing(MemoryMailbox):
    async def put(self, key, data):
        raise MailboxError("Access is denied.")


@pytest.mark.parametrize(("mailbox", "value"), [(Refusing, 0), (MemoryMailbox, np.nan)])
def test_a_founder_that_fails_leaves_nothing_on_the_disk(tmp_path, mailbox, value):
    arrays = model()
    arrays["b"][0] = value

    with pytest.raises((MailboxError, DivergedError)):
        join(arrays, mailbox(), "solo", gm.Options(spill=tmp_path), **SETTINGS)

    assert list(tmp_path.iterdir()) == []


def test_nodes_share_a_folder_and_a_founder_that_lost_leaves_nothing_there(tmp_path):
    mailbox = MemoryMailbox()
    in_parallel(*(lambda name=name: visit(mailbox, tmp_path, 10, name) for name in "abc"))

    assert inspection.verify(mailbox).ok
    assert len(list(tmp_path.iterdir())) == 1
    assert visit(mailbox, tmp_path, 0)[0] == as_bytes(loaded(mailbox, model()))


@pytest.mark.parametrize("spill", [True, "", "s3://bucket/spill"])
def test_spill_takes_only_a_folder(spill):
    with pytest.raises(ConfigurationError, match="spill must be a local folder"):
        gm.Options(spill=spill)
