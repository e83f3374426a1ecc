"""A model that is nothing but bytes, for tests and simulations."""

from collections.abc import Mapping, Sequence

from gradientmail.adapters.base import Adapter
from gradientmail.serialization import FLOAT_DTYPES, ParameterSpec, Schema, TensorBytes


class MemoryAdapter(Adapter):
    """Holds ``tensors``. Floating-point ones are trainable, the others are buffers."""

    framework = "memory"

    def __init__(self, tensors: Mapping[str, TensorBytes]) -> None:
        self._tensors = dict(tensors)

    @property
    def tensors(self) -> Mapping[str, TensorBytes]:
        """The current values."""
        return dict(self._tensors)

    def schema(self) -> Schema:
        return Schema(
            tuple(
                ParameterSpec(
                    name,
                    tensor.dtype,
                    tensor.shape,
                    "trainable" if tensor.dtype in FLOAT_DTYPES else "buffer",
                )
                for name, tensor in self._tensors.items()
            )
        )

    def snapshot(self, names: Sequence[str]) -> Mapping[str, TensorBytes]:
        return {name: self._tensors[name] for name in names}

    def apply(self, tensors: Mapping[str, TensorBytes]) -> None:
        self._tensors.update(tensors)
