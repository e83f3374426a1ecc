import ast
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
SURFACE = runpy.run_path(str(Path(__file__).with_name("surface.py")))
PINNED = set(SURFACE["PINNED"].read_text().splitlines())
OURS = ("gradientmail", "gradientmail_mlx", "gradientmail_s3", "gradientmail_torch")


def test_the_public_names_are_the_pinned_ones():
    found = SURFACE["surface"]()

    assert sorted(PINNED - found) == [], "released programs may use these"
    assert sorted(found - PINNED) == [], "run surface.py to pin these"


def test_the_examples_and_their_plugins_import_public_names_only():
    imported = {
        f"{node.module}.{alias.name}"
        for path in (ROOT / "examples").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in OURS
        for alias in node.names
    }

    assert imported
    assert sorted(imported - PINNED - SURFACE["MODULES"].keys()) == []
