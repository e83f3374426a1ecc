"""gradientmail for PyTorch: an adapter for modules, an array backend, and islands."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradientmail_torch.adapter import TorchAdapter
    from gradientmail_torch.backend import TorchBackend
    from gradientmail_torch.island import Island
    from gradientmail_torch.preflight import gradients

__all__ = ["Island", "TorchAdapter", "TorchBackend", "gradients"]

_MODULES = {
    "Island": "island",
    "TorchAdapter": "adapter",
    "TorchBackend": "backend",
    "gradients": "preflight",
}


def __getattr__(name: str) -> object:
    # Plugin discovery imports this package in every process, so torch waits until it is needed.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
