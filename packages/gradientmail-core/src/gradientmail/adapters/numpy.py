"""The adapter for a dict of NumPy arrays."""

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradientmail.adapters.base import Adapter, read_array, write_array
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import (
    FLOAT_DTYPES,
    Floats,
    ParameterSpec,
    Region,
    Role,
    Schema,
    TensorBytes,
    dtype_name,
)


class NumpyAdapter(Adapter):
    """Updates ``arrays`` in place. The training loop may also put new arrays in the dict.

    Args:
        arrays: The model. One array under two names is a tied tensor.
        buffers: Names to average rather than optimize. Integer arrays always are buffers.
        frozen: Names that never change.
    """

    framework = "numpy"

    def __init__(
        self,
        arrays: Mapping[str, NDArray[Any]],
        *,
        buffers: Collection[str] = (),
        frozen: Collection[str] = (),
    ) -> None:
        if unknown := sorted({*buffers, *frozen} - set(arrays)):
            raise ConfigurationError(f"The model has no arrays named {unknown}.")
        self._arrays = arrays
        self._roles: dict[str, Role] = dict.fromkeys(buffers, "buffer")
        self._roles.update(dict.fromkeys(frozen, "frozen"))

    def schema(self) -> Schema:
        names: dict[int, list[str]] = {}
        for name, array in self._arrays.items():
            if not isinstance(name, str) or not isinstance(array, np.ndarray):
                raise ConfigurationError(
                    f"A dict model maps strings to NumPy arrays, but {name!r} holds a"
                    f" {type(array).__name__}. For a torch or MLX model, pass the module itself."
                )
            names.setdefault(id(array), []).append(name)
        return Schema(tuple(self._spec(*sorted(tied)) for tied in names.values()))

    def _spec(self, name: str, *aliases: str) -> ParameterSpec:
        array = self._arrays[name]
        dtype = dtype_name(array.dtype, repr(name))
        role = self._roles.get(name, "trainable" if dtype in FLOAT_DTYPES else "buffer")
        if role != "frozen" and not array.flags.writeable:
            raise ConfigurationError(f"The array {name!r} is read-only. Pass a copy of it.")
        return ParameterSpec(name, dtype, array.shape, role, aliases=aliases)

    def snapshot(self, names: Sequence[str]) -> Mapping[str, TensorBytes]:
        return {name: TensorBytes.from_numpy(self._arrays[name]) for name in names}

    def apply(self, tensors: Mapping[str, TensorBytes]) -> None:
        for name, tensor in tensors.items():
            self._arrays[name][...] = tensor.to_numpy()

    def read(self, targets: Mapping[Region, Floats]) -> None:
        for region, target in targets.items():
            read_array(self._arrays[region.name][region.index], target)

    def write(self, values: Mapping[Region, Floats], keep: float = 0.0) -> None:
        for region, flat in values.items():
            write_array(self._arrays[region.name][region.index], flat, keep)

    def identities(self, names: Sequence[str]) -> Set[Hashable]:
        return {id(self._arrays[name]) for name in names if name in self._arrays}
