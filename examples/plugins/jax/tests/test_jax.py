"""The plugin, found through its entry point."""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradientmail as gm
import gradientmail_jax
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import TensorBytes
from gradientmail.testing import AdapterSuite
from gradientmail_jax import JaxAdapter, Parameters


@jax.jit
def add_one(tree):
    return jax.tree.map(lambda x: x + 1 if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


class TestJax(AdapterSuite):
    float_dtypes = ("BF16", "F16", "F32")

    def build(self, arrays):
        return Parameters(jax.tree.map(jnp.asarray, arrays))

    def values(self, model):
        return jax.tree.map(np.asarray, model.tree)

    def train(self, model):
        model.tree = add_one(model.tree)


def test_nested_leaves_are_stored_under_other_names_and_in_other_layouts():
    kernel = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    parameters = Parameters({"layers": [{"kernel": jnp.asarray(kernel)}], "key": jax.random.key(0)})
    rules = {"rename": {"*.kernel": "*.weight"}, "transpose": {"*.kernel": (2, 0, 1)}}
    adapter = JaxAdapter(parameters, keep_local="key", **rules)
    stored = adapter.snapshot(["layers.0.weight"])["layers.0.weight"].to_numpy()
    np.testing.assert_array_equal(stored, kernel.transpose(2, 0, 1))
    adapter.apply({"layers.0.weight": TensorBytes.from_numpy(-stored)})
    np.testing.assert_array_equal(parameters.tree["layers"][0]["kernel"], -kernel)


@pytest.mark.parametrize(
    ("model", "cure"),
    [
        (lambda: {"w": jnp.zeros(2)}, r"Pass gradientmail_jax\.Parameters"),
        (lambda: Parameters({"w": jnp.zeros(2), "name": "mlp"}), "keep_local"),
        (lambda: Parameters({"a.b": jnp.zeros(2), "a": {"b": jnp.zeros(2)}}), "dots"),
    ],
)
def test_a_tree_that_cannot_be_synced_is_refused_with_the_cure(model, cure, tmp_path):
    with pytest.raises(ConfigurationError, match=cure):
        gm.Session(model(), mailbox=tmp_path)


def test_the_readmes_program_trains_and_commits(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    loaded = Parameters({"w": jnp.zeros(4)})
    gm.load(loaded, "./runs/jax")
    # How far outer momentum overshoots depends on when the commits arrive.
    assert (loaded.tree["w"] > 0.3).all()


def test_it_imports_only_public_names():
    imported = [
        f"{node.module}.{name.name}"
        for path in Path(gradientmail_jax.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
    ]
    assert "gradientmail.adapters.Adapter" in imported
    assert [name for name in imported if "._" in name] == []
