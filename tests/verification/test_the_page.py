import re
from pathlib import Path

from gradientmail.preflight import Report

PAGE = Path(__file__).parents[2] / "docs" / "verification.md"


def test_the_programs_on_the_page_run_in_their_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for program in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(program, names)
    assert Report.load("report.json").passed
