"""``MlxAdapter``, which the distribution gradientmail-mlx supplies."""

from gradientmail.errors import MissingPluginError

try:
    from gradientmail_mlx import MlxAdapter
except ModuleNotFoundError as error:
    raise MissingPluginError(
        f"MlxAdapter needs the module {error.name!r}. Install gradientmail-mlx."
    ) from error

__all__ = ["MlxAdapter"]
