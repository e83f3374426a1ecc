import json
import sys
from dataclasses import dataclass

import pytest

from gradientmail.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    error: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, and checks its exit status."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["gradientmail", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        code, said = exit.value.code, capsys.readouterr()
        failed = isinstance(code, str)
        outcome = Outcome(1 if failed else code, said.out, code if failed else said.err)
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture(params=["folder", "moto"])
def url(request, tmp_path):
    """An empty location, with room beside it."""
    if request.param == "folder":
        return str(tmp_path / "run")
    return f"{request.getfixturevalue('moto_url')}/run"
