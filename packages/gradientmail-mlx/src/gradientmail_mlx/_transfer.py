"""Moves values between NumPy and MLX."""

import contextlib
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from gradientmail.errors import ConfigurationError
from gradientmail.serialization import DTYPES

# MLX has no error types of its own, so its causes are told apart by their words.
_CAUSES = {
    "during function transformations": (
        "is being traced by mx.compile or another transformation."
        " Call session.step() after the compiled function, not inside it."
    ),
    "without a primitive": (
        "was changed inside mx.compile without being captured. Compile the step with"
        " inputs=state and outputs=state, where state = [model.state, optimizer.state]."
    ),
    "There is no Stream": (
        "was left unevaluated by another thread. Call mx.eval(model.parameters()) on that thread."
    ),
}


def as_numpy(array: mx.array) -> NDArray[Any]:
    """A view of the values, which the caller must not write to."""
    if array.dtype == mx.bfloat16:
        return as_numpy(array.view(mx.uint16)).view(DTYPES["BF16"])
    # A failure inside the buffer protocol would not reach Python as an exception.
    mx.eval(array)
    return np.asarray(array)


def as_array(array: NDArray[Any]) -> mx.array:
    """A copy of ``array``, in the same dtype."""
    if array.dtype == DTYPES["BF16"]:
        return as_array(array.view(np.uint16)).view(mx.bfloat16)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    return mx.array(array, mx.float64 if array.dtype == np.float64 else None)


def evaluate(arrays: Mapping[str, mx.array]) -> None:
    """Evaluate a model's arrays on this thread, or say what the user must change."""
    with contextlib.suppress(RuntimeError, ValueError):
        mx.eval(*arrays.values())
        return
    # Once more, one by one, to name the array at fault.
    for name, array in arrays.items():
        try:
            mx.eval(array)
        except (RuntimeError, ValueError) as error:
            for words, cause in _CAUSES.items():
                if words in str(error):
                    raise ConfigurationError(f"The array {name!r} {cause}") from error
            raise
