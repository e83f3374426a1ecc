"""The bundle at the root matches its members, and importing core stays light."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "mlx", "jax", "obstore", "boto3", "botocore", "typer", "click", "rich", "pytest"}
MLX_EXTRAS = {"cpu": "mlx", "cuda12": "mlx-cuda12", "cuda13": "mlx-cuda13"}


def read(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def sources(pyproject):
    return pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


BUNDLE = read(ROOT)
MEMBERS = {folder.name: read(folder) for folder in sorted(ROOT.glob("packages/gradientmail-*"))}


def outside_needs(*members):
    return {
        line
        for member in members
        for line in MEMBERS[f"gradientmail-{member}"]["project"]["dependencies"]
        if Requirement(line).name not in MEMBERS
    }


def loaded_by(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return {name.partition(".")[0] for name in names}


def test_the_bundle_holds_the_source_of_every_member():
    expected = [f"packages/{name}/{path}" for name in MEMBERS for path in sources(MEMBERS[name])]
    assert sorted(sources(BUNDLE)) == expected
    assert all((ROOT / path / "py.typed").is_file() for path in expected)


def test_the_bundle_needs_what_its_members_need_with_frameworks_as_extras():
    extras = {name: outside_needs(name) - outside_needs("core") for name in ("torch", "mlx")}
    for member in MEMBERS.values():
        for name, lines in member["project"].get("optional-dependencies", {}).items():
            extras.setdefault(MLX_EXTRAS.get(name, name), set()).update(lines)

    assert set(BUNDLE["project"]["dependencies"]) == outside_needs("core", "s3")
    assert {k: set(v) for k, v in BUNDLE["project"]["optional-dependencies"].items()} == extras


@pytest.mark.parametrize("extra", [None, "mlx-cuda12", "mlx-cuda13"])
def test_a_cuda_build_of_mlx_can_be_had_without_the_cpu_build_that_overwrites_it(extra):
    needs = BUNDLE["project"]["optional-dependencies"][extra] if extra else outside_needs("mlx")
    builds = {build for line in needs for build in Requirement(line).extras}

    assert builds == ({extra.removeprefix("mlx-")} if extra else set())


def test_the_bundle_repeats_every_entry_point_and_script():
    plugins, scripts = {}, {}
    for member in MEMBERS.values():
        plugins |= member["project"]["entry-points"]["gradientmail"]
        scripts |= member["project"].get("scripts", {})

    assert BUNDLE["project"]["entry-points"] == {"gradientmail": plugins}
    assert BUNDLE["project"]["scripts"] == scripts


@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_has_the_bundles_version_and_licence_and_a_readme(name):
    project, folder = MEMBERS[name]["project"], ROOT / "packages" / name
    for field in ("version", "requires-python", "license"):
        assert project[field] == BUNDLE["project"][field]
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert (folder / project["readme"]).read_text().startswith(f"# {name}\n")


@pytest.mark.parametrize("name", sorted(MEMBERS.keys() - {"gradientmail-core"}))
def test_a_plugin_needs_this_very_core_and_not_the_strangers_package(name):
    needs = MEMBERS[name]["project"]["dependencies"]
    ours = [line for line in needs if line.startswith("gradientmail")]
    assert ours == [f"gradientmail-core=={BUNDLE['project']['version']}"]


def test_importing_gradientmail_loads_no_framework_store_client_or_cli_library():
    loaded = loaded_by("import gradientmail")
    assert "gradientmail" in loaded
    assert not loaded & HEAVY


def test_discovering_every_plugin_loads_none_either():
    loaded = loaded_by(
        "from gradientmail import plugins\n"
        "assert not [plugin for plugin in plugins.installed() if plugin.error]"
    )
    assert {"gradientmail_torch", "gradientmail_mlx", "gradientmail_s3"} <= loaded
    assert not loaded & HEAVY
