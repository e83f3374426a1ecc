"""A plugin's codec, merge and outer optimizer, by name. The plugin is the one in the tutorial."""

import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import gradientmail as gm
from gradientmail import inspection, plugins
from gradientmail.algorithms import TrimmedMean
from gradientmail.backends import Backend
from gradientmail.codecs import codec_named
from gradientmail.errors import ConfigurationError, MissingPluginError
from support.runs import contents, in_parallel, join, loaded, model, records, train

TUTORIAL = Path(__file__).parents[3] / "docs" / "plugins.md"
SETTINGS = {"codec": "fp16", "merge": "midrange", "outer_optimizer": "sign"}


@pytest.fixture
def uninstall(tmp_path, monkeypatch):
    """Lays the plugin out as pip would, and gives the function that removes it."""
    blocks = re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    (source,) = (block for block in blocks if "def gradientmail_codecs" in block)
    (tmp_path / "tutorial_plugin.py").write_text(source)
    (info := tmp_path / "tutorial-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tutorial\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def register(line=""):
        (info / "entry_points.txt").write_text(f"[gradientmail]\n{line}")
        plugins.installed.cache_clear()
        codec_named.cache_clear()

    register("tutorial = tutorial_plugin")
    yield register
    register()
    sys.modules.pop("tutorial_plugin", None)


def one_round(mailbox, moves, **settings):
    """The commit after each learner has moved its weights from zero, once and in lockstep."""

    def learn(name, move):
        arrays = model(size=1000, names="a")
        with join(arrays, mailbox, name, sync_every=1, overlap_steps=0, **settings) as session:
            session.wait_for(len(moves), timeout=60)
            arrays["a"] += move
            session.step()

    in_parallel(*(lambda n=n, move=move: learn(f"n{n}", move) for n, move in enumerate(moves)))
    assert len(records(mailbox)[0].participants) == len(moves)
    return loaded(mailbox, model(size=1000, names="a"))["a"]


@pytest.mark.parametrize(
    ("setting", "moves", "expected"),
    [
        ("codec", [0.1], np.float32(np.float16(0.1))),
        ("merge", [1.0, 2.0, 6.0], 3.5),
        ("outer_optimizer", [3.0], 1.0),
    ],
)
def test_each_does_its_arithmetic_in_a_run_that_replays(
    uninstall, tmp_path, setting, moves, expected
):
    committed = one_round(tmp_path / "run", moves, **{setting: SETTINGS[setting]})
    assert set(committed) == {expected}
    audit = inspection.verify(tmp_path / "run")
    assert audit.ok and audit.replayed


@pytest.mark.parametrize(("setting", "name"), SETTINGS.items())
def test_a_node_that_lacks_one_is_told_which_and_writes_nothing(uninstall, tmp_path, setting, name):
    join(model(), tmp_path / "run", **{setting: name}).close()
    before = contents(tmp_path / "run")
    uninstall()
    with pytest.raises(MissingPluginError, match=f"the {setting.replace('_', ' ')} '{name}'"):
        gm.Session(model(), mailbox=tmp_path / "run")
    assert contents(tmp_path / "run") == before


class Doubled(gm.WeightedMean):
    def combine(self, xp, deltas, inputs):
        return [2 * draft for draft in super().combine(xp, deltas, inputs)]


class Unregistered(Doubled):
    name = "unregistered"


@dataclasses.dataclass(frozen=True)
class WithOption(gm.WeightedMean):
    option: int = 1


@pytest.mark.parametrize(
    ("merge", "error"),
    [
        (Doubled(), ConfigurationError),
        (Unregistered(), MissingPluginError),
        (WithOption(), ConfigurationError),
    ],
)
def test_a_merge_that_other_nodes_could_not_rebuild_is_refused_before_any_write(
    tmp_path, merge, error
):
    join(model(), tmp_path / "run").close()
    before = contents(tmp_path)
    refused = f"{type(merge).__name__}.*gradientmail_merges"

    for location in ("run", "new"):
        with pytest.raises(error, match=refused):
            join(model(), tmp_path / location, merge=merge)
    with pytest.raises(error, match=refused):
        inspection.fork(tmp_path / "run", tmp_path / "new", settings={"merge": merge})
    assert contents(tmp_path) == before


def test_a_subclass_that_only_changes_a_default_is_its_parent(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Strict(TrimmedMean):
        trim: float = 0.4

    assert set(one_round(tmp_path, [1.0, 2.0, 6.0], merge=Strict())) == {2}


class BadWithIntegers(Backend):
    """NumPy, except that it halves packed codes. So it is exact for fp32, and not for int4."""

    xp = np

    def from_numpy(self, array):
        return array // 2 if array.dtype == np.uint8 else array

    def to_numpy(self, array):
        return np.asarray(array)


@pytest.mark.parametrize("codec", ["fp32", "int4"])
def test_a_joiner_checks_its_backend_against_the_settings_of_the_run(tmp_path, caplog, codec):
    with join(founder := model(size=1000), tmp_path, codec=codec, overlap_steps=0) as session:
        train(session, founder, 4)

    gm.Session(joiner := model(size=1000), mailbox=tmp_path, backend=BadWithIntegers()).close()

    assert joiner["a"].tolist() == founder["a"].tolist()
    assert ("does not give NumPy's bytes" in caplog.text) is (codec == "int4")
