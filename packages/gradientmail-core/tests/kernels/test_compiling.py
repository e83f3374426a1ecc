"""The backend ``numba`` starts wherever numba does, and says so where it is missing."""

import sys
import tempfile

import pytest

import gradientmail as gm
from gradientmail.errors import MissingPluginError
from support.runs import model


def double(number):
    return 2 * number


@pytest.fixture
def compile_double(monkeypatch, tmp_path):
    """Compiles ``double`` as the loops are, with its cache in ``tmp_path``."""
    numba = pytest.importorskip("numba")
    from gradientmail.kernels import loops

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: loops._compiled(numba.types.intp)(double)


def test_a_loop_is_compiled_where_no_folder_can_be_written(compile_double, monkeypatch):
    def refuse(**options):
        raise OSError("Read-only file system")

    # This is how numba tries each folder. Permissions would not stop root.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)

    assert compile_double()(2) == 4


def test_a_loop_comes_from_the_cache_unless_a_crash_has_emptied_that(compile_double, tmp_path):
    compile_double()
    assert compile_double().stats.cache_hits
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")

    assert compile_double()(2) == 4


def test_without_numba_the_backend_is_refused_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "numba", None)
    for name in ("fused", "loops"):
        monkeypatch.delitem(sys.modules, f"gradientmail.kernels.{name}", raising=False)
        monkeypatch.delattr(f"gradientmail.kernels.{name}", raising=False)

    with pytest.raises(MissingPluginError, match="needs the module 'numba'"):
        gm.Session(model(), mailbox=tmp_path, backend="numba")
    assert list(tmp_path.iterdir()) == []
