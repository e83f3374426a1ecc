"""Adapters give gradientmail a model's tensors, whatever the framework."""

from gradientmail import plugins
from gradientmail.adapters.base import Adapter
from gradientmail.adapters.memory import MemoryAdapter
from gradientmail.adapters.numpy import NumpyAdapter

__all__ = ["Adapter", "MemoryAdapter", "NumpyAdapter", "adapt"]


def adapt(model: object) -> Adapter:
    """An adapter for ``model`` from the first plugin that knows its type. Adapters pass through."""
    if isinstance(model, Adapter):
        return model
    for factory in plugins.factories("adapters").values():
        adapter: Adapter | None = factory(model)
        if adapter is not None:
            return adapter
    packages = [cls.__module__.partition(".")[0] for cls in type(model).__mro__]
    framework = next((name for name in packages if name in ("torch", "mlx")), "")
    wanted = f"an adapter for a model of type {type(model).__qualname__}"
    if isinstance(model, dict) and not framework:
        wanted += " that holds no NumPy array (pass a module itself, not its state)"
    raise plugins.missing("adapters", framework, wanted)
