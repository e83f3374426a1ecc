"""``watch --tensorboard`` and ``--wandb``, checked by reading back what they wrote."""

import json
import math
import signal
import struct
import subprocess
import sys

import pytest

import gradientmail as gm
from gradientmail import inspection
from support.runs import POLL, model, train, wait_until


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))


@pytest.fixture
def commits(tmp_path):
    """A run with half of its budget done, and its commits after 2, 4, 6 and 8 steps."""
    found = {}
    for steps in (2, 4, 6, 8):
        with join(arrays := model(), tmp_path) as session:
            train(session, arrays, samples=10)
            session.step(samples=10, loss=0.5)
        with session.committed() as found[steps]:
            pass
    return found


def join(arrays, folder):
    algorithm, budget = gm.DiLoCo(sync_every=100, fragments=1), gm.Budget(steps=16)
    return gm.Session(
        arrays, mailbox=folder / "run", algorithm=algorithm, budget=budget, poll_interval=POLL
    )


@pytest.fixture
def watcher(tmp_path):
    """Starts ``watch`` in a process that cannot import torch."""
    script = "import sys; sys.modules['torch'] = None; from gradientmail.cli import main; main()"
    started = []

    def start(*flags):
        command = [sys.executable, "-c", script, "watch", tmp_path / "run", "--json", *flags]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert json.loads(started[-1].stdout.readline())["steps"] == 8
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def in_tensorboard(folder):
    """Every point in every file, by chart."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    charts = {}
    for path in sorted(folder.rglob("events.*")):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                point = event.step, make_ndarray(value.tensor).item()
                charts.setdefault(value.tag, []).append(point)
    return charts


def in_wandb(folder):
    """The same for offline runs, each chart over the axis that was defined for it."""
    from wandb.proto.wandb_internal_pb2 import Record

    charts = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # After a header, each record has a checksum, a length and a type. These fit in one block.
        data, axes = path.read_bytes()[7:], {}
        while data:
            _, length, whole = struct.unpack("<IHB", data[:7])
            assert whole == 1
            record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
            if record.HasField("metric"):
                axes[record.metric.glob_name] = record.metric.step_metric
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for name, value in row.items():
                if axis := axes.get(f"{name.partition('/')[0]}/*"):
                    charts.setdefault(name, []).append((row[axis], value))
        assert record.HasField("exit") or record.HasField("final") or record.HasField("footer")
    return charts


def test_watchers_that_start_late_and_restart_draw_each_evaluation_once(tmp_path, commits, watcher):
    pytest.importorskip("tensorboard")
    pytest.importorskip("wandb")
    flags = "--tensorboard", tmp_path / "board", "--wandb", "project", "--interval", "0.05"
    commits[6].report({"loss": 3})

    with join(model(), tmp_path):
        first = watcher(*flags)
        commits[2].report({"loss": 5, "broken": math.inf})
        looks = (json.loads(line) for line in first.stdout)
        next(look for look in looks if len(look["metrics"]) == 2)
        first.send_signal(signal.SIGTERM)
        first.communicate(timeout=120)
        assert first.returncode == 143
    for charts in in_tensorboard(tmp_path), in_wandb(tmp_path):
        assert sorted(charts["eval/loss"]) == [(2, 5), (6, 3)]
        assert math.isnan(charts["eval/broken"][0][1])
        assert charts["train/loss"] == [(8, 0.5)]
        assert charts["run/steps"] == [(8, 8)]
        assert charts["run/samples"] == [(8, 80)]
        assert charts["run/share_done"] == [(8, 0.5)]
        assert charts["run/live_learners"] == [(8, 1)]
        rate = inspection.status(tmp_path / "run").samples_per_second
        assert charts["run/samples_per_second"] == [(8, pytest.approx(rate))]

    commits[8].report({"loss": 2})
    second = watcher(*flags)
    second.send_signal(signal.SIGINT)
    second.communicate(timeout=120)
    commits[4].report({"loss": 4})
    third = watcher(*flags, "--count", "1")
    assert (second.returncode, third.wait(120)) == (0, 0)

    # TensorBoard would drop the points before a step that goes back.
    assert in_tensorboard(tmp_path)["eval/loss"] == [(2, 5), (4, 4), (6, 3), (8, 2)]
    assert in_wandb(tmp_path)["eval/loss"] == [(6, 3), (2, 5), (8, 2), (4, 4)]


def test_tensorboard_gets_each_point_while_the_watcher_runs(tmp_path, commits, watcher):
    pytest.importorskip("tensorboard")
    commits[2].report({"loss": 5})
    watcher("--tensorboard", tmp_path / "board", "--interval", "0.2")
    commits[4].report({"loss": 4})
    with join(model(), tmp_path) as session:
        session.step(loss=0.25)
    wait_until(lambda: in_tensorboard(tmp_path)["train/loss"][-1] == (9, 0.25))
    wait_until(lambda: in_tensorboard(tmp_path)["eval/loss"] == [(2, 5), (4, 4)])


@pytest.mark.parametrize("library", ["tensorboard", "wandb"])
def test_a_missing_library_is_named_with_its_extra(cli, monkeypatch, tmp_path, library):
    monkeypatch.setitem(sys.modules, library, None)
    outcome = cli("watch", tmp_path, f"--{library}", "somewhere", status=1)
    assert f"gradientmail-core[{library}]" in outcome.error


def test_a_folder_or_a_project_that_cannot_be_used_is_an_error(cli, tmp_path, commits):
    pytest.importorskip("tensorboard")
    pytest.importorskip("wandb")
    run = tmp_path / "run"
    assert (
        "Cannot write" in cli("watch", run, "--tensorboard", run / "manifest.json", status=1).error
    )
    assert "cannot start" in cli("watch", run, "--wandb", "a/b", status=1).error
