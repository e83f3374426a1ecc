"""Plugins are found through real entry points, and a broken one harms only itself."""

import sys

import numpy as np
import pytest

import gradientmail as gm
from gradientmail import inspection, plugins
from gradientmail.errors import MissingPluginError
from gradientmail.mailbox import open_mailbox

HOOK = "from gradientmail.plugins import hookimpl\n@hookimpl\n"
WORKING = f"""
from gradientmail.mailbox.memory import MemoryMailbox
{HOOK}
def gradientmail_mailboxes():
    return {{"pigeon": MemoryMailbox}}
"""
BACKEND = "def gradientmail_backends(): return {'abacus': lambda: __import__('beads')}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution with one plugin module, as pip would."""
    modules = []

    def install(name, source):
        modules.append(f"{name}_plugin")
        (tmp_path / f"{name}_plugin.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[gradientmail]\n{name} = {name}_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.installed.cache_clear()

    yield install
    plugins.installed.cache_clear()
    for module in modules:
        sys.modules.pop(module, None)


def test_a_backend_without_its_library_names_the_module(install, tmp_path):
    install("abacus", HOOK + BACKEND)
    with pytest.raises(MissingPluginError, match="backend 'abacus' needs the module 'beads'"):
        gm.Session({"a": np.zeros(1)}, mailbox=tmp_path / "run", backend="abacus")


def test_an_installed_plugin_serves_its_scheme_whatever_the_case(install):
    install("pigeon", WORKING)
    assert open_mailbox("Pigeon://Loft/Run").url == "memory://pigeon://Loft/Run"


@pytest.mark.parametrize(
    "source",
    [
        "import a_module_that_is_not_installed",
        "this is not Python",
        f"{HOOK}def gradientmail_mailboxes(): raise RuntimeError('no licence')",
        f"{HOOK}def gradientmail_mailboxes(): return 7",
        f"{HOOK}def gradientmail_mailbox(): return {{}}",
        f"{HOOK}def gradientmail_mailboxes(url): return {{}}",
    ],
    ids=["import", "syntax", "hook raises", "wrong result", "misspelt hook", "wrong signature"],
)
def test_a_broken_plugin_is_reported_and_does_not_stop_the_others(install, caplog, source):
    install("broken", source)
    install("pigeon", WORKING)

    assert {"pigeon", "file", "memory"} <= set(plugins.factories("mailboxes"))
    assert [plugin.name for plugin in plugins.installed() if plugin.error] == ["broken"]
    assert "'broken' failed to load" in caplog.text
    with pytest.raises(MissingPluginError, match="'broken' failed to load"):
        open_mailbox("owl://run")


@pytest.mark.parametrize("url", ["s3://bucket/run", "S3://bucket/run", "az://container/run"])
def test_a_scheme_whose_plugin_is_absent_names_the_distribution(monkeypatch, url):
    others = tuple(plugin for plugin in plugins.installed() if plugin.name != "s3")
    monkeypatch.setattr(plugins, "installed", lambda: others)
    with pytest.raises(MissingPluginError, match="Install gradientmail-s3"):
        open_mailbox(url)


def test_the_s3_re_export_names_the_distribution_when_it_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradientmail_s3", None)
    monkeypatch.delitem(sys.modules, "gradientmail.mailbox.s3", raising=False)
    with pytest.raises(MissingPluginError, match="Install gradientmail-s3"):
        import gradientmail.mailbox.s3  # noqa: F401


def test_two_plugins_that_claim_one_name_are_both_named(install, caplog, tmp_path):
    install("dove", WORKING)
    install("pigeon", WORKING)

    (failed,) = (check for check in inspection.doctor(tmp_path / "run").checks if not check.passed)
    assert "dove_plugin and pigeon_plugin each offer 'pigeon'" in failed.detail
    assert "pigeon_plugin is used" in failed.detail
    assert failed.detail in caplog.text
