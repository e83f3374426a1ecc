import runpy
from pathlib import Path


def test_the_public_names_are_the_pinned_ones():
    module = runpy.run_path(str(Path(__file__).with_name("surface.py")))
    pinned, found = set(module["PINNED"].read_text().splitlines()), module["surface"]()

    assert sorted(pinned - found) == [], "released programs may use these"
    assert sorted(found - pinned) == [], "run surface.py to pin these"
