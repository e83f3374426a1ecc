"""gradientmail for MLX: an adapter for modules, and an array backend."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradientmail_mlx.adapter import MlxAdapter
    from gradientmail_mlx.backend import MlxBackend
    from gradientmail_mlx.preflight import gradients

__all__ = ["MlxAdapter", "MlxBackend", "gradients"]

_MODULES = {"MlxAdapter": "adapter", "MlxBackend": "backend", "gradients": "preflight"}


def __getattr__(name: str) -> object:
    # Plugin discovery imports this package in every process, so MLX waits until it is needed.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
