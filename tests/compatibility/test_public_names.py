import ast
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
SURFACE = runpy.run_path(str(Path(__file__).with_name("surface.py")))
PINNED = set(SURFACE["PINNED"].read_text().splitlines())
OURS = ("gradientmail", "gradientmail_mlx", "gradientmail_s3", "gradientmail_torch")


def test_every_pinned_name_is_still_there():
    found = SURFACE["surface"]()
    # A parameter that has gained a default still takes what it took.
    found |= {line.partition("=")[0] + ")" for line in found if "=" in line}

    assert sorted(PINNED - found) == [], "released programs may use these"


def test_whatever_is_exported_is_pinned():
    assert sorted(SURFACE["exported"]() - PINNED) == [], "pin these with surface.py"


def test_a_pinned_signature_gains_only_optional_parameters():
    added = [line for line in SURFACE["surface"]() - PINNED if line.partition("(")[0] in PINNED]

    assert [line for line in added if "=" not in line and "(var_" not in line] == []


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
