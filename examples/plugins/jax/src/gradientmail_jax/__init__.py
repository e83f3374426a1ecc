"""gradientmail for JAX: an adapter for pytrees of parameters."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradientmail_jax.adapter import JaxAdapter, Parameters, gradients

__all__ = ["JaxAdapter", "Parameters", "gradients"]


def __getattr__(name: str) -> object:
    # Plugin discovery imports this package in every process, so JAX waits until it is needed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.adapter"), name)
