"""An MLX loss as a preflight's function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

from gradientmail.adapters import Adapter
from gradientmail.errors import ConfigurationError
from gradientmail.preflight import Batch, Evaluate
from gradientmail_mlx import _inventory
from gradientmail_mlx._transfer import as_array
from gradientmail_mlx.adapter import MlxAdapter

Loss = Callable[[Any, dict[str, mx.array]], mx.array]


def gradients(loss: Loss) -> Evaluate:
    """For ``Preflight``: differentiates ``loss(model, batch)``, with the model in eval mode.

    The batch arrives as MLX arrays, with float64 narrowed to float32. Modes, arrays and the random
    state stay as they were.
    """

    def evaluate(adapter: Adapter, batch: Batch) -> tuple[float, dict[str, NDArray[Any]]]:
        if not isinstance(adapter, MlxAdapter):
            raise ConfigurationError(
                f"gradientmail_mlx.gradients needs an MLX module, not a {type(adapter).__name__}."
                " Use the helper of the model's framework."
            )
        specs = adapter.schema().parameters
        places = {s.name: adapter._place(s.name) for s in specs if s.role == "trainable"}
        inputs = {
            name: as_array(array.astype("float32") if array.dtype == "float64" else array)
            for name, array in batch.items()
        }

        # By slot and not by the parameter tree, in which a shared module appears twice.
        def of_arrays(arrays: dict[str, mx.array]) -> mx.array:
            for name, place in places.items():
                place.slot.holder[place.slot.key] = arrays[name]
            value = loss(adapter._model, inputs)
            if not isinstance(value, mx.array) or value.size != 1:
                raise ConfigurationError(
                    "A preflight's loss must be an array of one number. Return the mean, without"
                    " .item()."
                )
            return value.reshape(())

        with _undisturbed(adapter._model):
            value, found = mx.value_and_grad(of_arrays)(
                {name: place.slot.array for name, place in places.items()}
            )
            mx.eval(value, found)
        stored = {name: place.as_stored(found[name]) for name, place in places.items()}
        return float(value), stored

    return evaluate


@contextlib.contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """Eval mode, and afterwards the modes, the random state and the very same array objects."""
    modes = [(module, module.training) for module in model.modules()]
    arrays = [(slot, slot.array) for slot in _inventory.slots(model)]
    state: Any = mx.random.state
    high, low = state[0].tolist()
    try:
        model.eval()
        yield
    finally:
        # The state cannot be assigned, but it is a key, and a seed is a key's two halves.
        mx.random.seed(high << 32 | low)
        for slot, array in arrays:
            slot.holder[slot.key] = array
        for module, training in modes:
            module._set_training_mode(training)
