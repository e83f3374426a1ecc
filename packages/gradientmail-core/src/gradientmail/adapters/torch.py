"""``TorchAdapter``, which the distribution gradientmail-torch supplies."""

from gradientmail.errors import MissingPluginError

try:
    from gradientmail_torch import TorchAdapter
except ModuleNotFoundError as error:
    raise MissingPluginError(
        f"TorchAdapter needs the module {error.name!r}. Install gradientmail-torch."
    ) from error

__all__ = ["TorchAdapter"]
