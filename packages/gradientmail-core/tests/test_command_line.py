import re
import subprocess
import sys

import pytest

from gradientmail.cli import demo
from support.runs import contents


def gradientmail(*arguments):
    command = [sys.executable, "-m", "gradientmail", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_demo_trains_and_leaves_the_location_as_it_was(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    result = gradientmail("demo", tmp_path)

    assert result.returncode == 0, result.stderr
    assert "The replicas agree." in result.stdout
    assert contents(tmp_path) == {"mine.txt": b"mine"}
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_an_interrupted_demo_removes_its_run(tmp_path, monkeypatch):
    def interrupt(model, session, seed):
        assert contents(tmp_path)
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "_train", interrupt)
    with pytest.raises(KeyboardInterrupt):
        demo.demo(str(tmp_path))

    assert list(tmp_path.iterdir()) == []


def test_it_tells_its_version():
    result = gradientmail("--version")

    assert result.returncode == 0, result.stderr
    assert re.match(r"gradientmail-(core|all) \d+\.\d+", result.stdout)


def test_a_failure_is_one_line_in_which_text_stays_text(tmp_path):
    result = gradientmail("serve", tmp_path / "no\x1b[31mrun")

    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: There is no run in")
    assert "no\\x1b[31mrun" in line
