"""The entry point: adapts ``Parameters``."""

import sys

import gradientmail_jax
from gradientmail.adapters import Adapter
from gradientmail.errors import ConfigurationError
from gradientmail.plugins import Factories, hookimpl


@hookimpl
def gradientmail_adapters() -> Factories:
    return {"jax": _adapt}


def _adapt(model: object) -> Adapter | None:
    # A process that has not imported JAX cannot hold a JAX model.
    if (jax := sys.modules.get("jax")) is None:
        return None
    if isinstance(model, gradientmail_jax.Parameters):
        return gradientmail_jax.JaxAdapter(model)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):
        raise ConfigurationError(
            "JAX arrays cannot be updated in place. Pass gradientmail_jax.Parameters(tree), and"
            " let the training loop read and replace its .tree."
        )
    return None
