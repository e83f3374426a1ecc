"""The entry point that offers the torch adapter and backend."""

import sys

import gradientmail_torch
from gradientmail.adapters import Adapter
from gradientmail.plugins import Factories, hookimpl


def _adapt(model: object) -> Adapter | None:
    # A process that has not imported torch cannot hold a torch model.
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return None
    return gradientmail_torch.TorchAdapter(model)


@hookimpl
def gradientmail_adapters() -> Factories:
    return {"torch": _adapt}


@hookimpl
def gradientmail_backends() -> Factories:
    return {"torch": lambda: gradientmail_torch.TorchBackend()}
