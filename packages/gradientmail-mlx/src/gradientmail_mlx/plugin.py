"""The entry point that offers the MLX adapter and backend."""

import sys

import gradientmail_mlx
from gradientmail.adapters import Adapter
from gradientmail.plugins import Factories, hookimpl


def _adapt(model: object) -> Adapter | None:
    # A process that has not imported MLX cannot hold an MLX model.
    nn = sys.modules.get("mlx.nn")
    if nn is None or not isinstance(model, nn.Module):
        return None
    return gradientmail_mlx.MlxAdapter(model)


@hookimpl
def gradientmail_adapters() -> Factories:
    return {"mlx": _adapt}


@hookimpl
def gradientmail_backends() -> Factories:
    return {"mlx": lambda: gradientmail_mlx.MlxBackend()}
