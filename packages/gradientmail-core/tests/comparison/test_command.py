"""``gradientmail compare``, as it is typed."""

import hashlib
import json
import subprocess
import sys

import pytest

GROUPS = ["[bold]code[/]", "\x1b[2Jprose"]


@pytest.fixture
def run(tmp_path):
    for name, gain in ("a.csv", 0), ("b.csv", 1):
        rows = [f"{n},{n + gain * (1 + n % 3)},{GROUPS[n >= 12]}" for n in range(15)]
        (tmp_path / name).write_text("\n".join(["id,score,group", *rows]))
    command = [sys.executable, "-m", "gradientmail", "compare"]
    return lambda *more: subprocess.run(
        [*command, *more], cwd=tmp_path, capture_output=True, text=True
    )


def test_it_prints_the_result_and_shows_names_as_text(run):
    said = run("a.csv", "b.csv").stdout

    overall = next(line for line in said.splitlines() if line.startswith("overall"))
    assert overall.split()[1:6] == ["15", "15", "7", "9", "+2"]
    assert "B scores higher than A" in said
    assert "none (too few clusters: 3" in said
    assert "[bold]code[/]" in said and "\\x1b[2Jprose" in said


def test_its_json_holds_the_files_hashes_and_repeats_exactly(run, tmp_path):
    first, second = (run("a.csv", "b.csv", "--json", "--seed", "7").stdout for _ in range(2))

    assert first == second
    report = json.loads(first)
    assert report["b"]["sha256"] == hashlib.sha256((tmp_path / "b.csv").read_bytes()).hexdigest()
    assert (report["seed"], report["overall"]["difference"]) == (7, 2)
    assert report["groups"][GROUPS[1]]["interval"] is None


def test_a_refusal_is_one_line_and_exit_1(run):
    done = run("a.csv", "absent.csv")
    assert (done.returncode, done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) == 1 and "absent.csv" in done.stderr
