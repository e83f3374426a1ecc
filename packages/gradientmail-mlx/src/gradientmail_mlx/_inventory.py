"""Finds a module's arrays, under the names and in the layouts that torch gives them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.containers import Sequential
from mlx.nn.layers.convolution import Conv1d, Conv2d, Conv3d
from mlx.nn.layers.convolution_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Bilinear
from mlx.nn.layers.normalization import BatchNorm

from gradientmail.adapters.mapping import Axes, TensorInfo
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import FLOAT_DTYPES, Role

_DTYPES = {
    # The dtype of its parts.
    mx.complex64: "F32",
    mx.float64: "F64",
    mx.float32: "F32",
    mx.float16: "F16",
    mx.bfloat16: "BF16",
    mx.int64: "I64",
    mx.int32: "I32",
    mx.int16: "I16",
    mx.int8: "I8",
    mx.uint64: "U64",
    mx.uint32: "U32",
    mx.uint16: "U16",
    mx.uint8: "U8",
    mx.bool_: "BOOL",
}
# By type, never by shape: a 3x3 kernel on 3 channels has the same shape in both layouts.
_WEIGHT_AXES: dict[type, Axes] = {
    Conv1d: (0, 2, 1),
    Conv2d: (0, 3, 1, 2),
    Conv3d: (0, 4, 1, 2, 3),
    ConvTranspose1d: (2, 0, 1),
    ConvTranspose2d: (3, 0, 1, 2),
    ConvTranspose3d: (4, 0, 1, 2, 3),
    Bilinear: (0, 2, 1),
}
_STATISTICS = frozenset({"running_mean", "running_var"})


@dataclass(frozen=True)
class Slot:
    """A place that holds an array. Optimizers put a new array there at every step.

    Attributes:
        name: As torch would have it.
        path: As MLX has it.
    """

    name: str
    path: str
    holder: Any
    key: str | int
    trainable: bool

    @property
    def place(self) -> tuple[int, str | int]:
        """The same for every way to reach it."""
        return id(self.holder), self.key

    @property
    def array(self) -> mx.array:
        array: mx.array = self.holder[self.key]
        return array


def slots(module: Any, prefix: str = "", trainable: bool = True, root: str = "") -> Iterator[Slot]:
    """What ``module.parameters()`` holds, once for each way to reach it."""

    def visit(holder: Any, key: str | int, path: str, trainable: bool) -> Iterator[Slot]:
        value = holder[key]
        if not module.valid_parameter_filter(module, path, value):
            return
        trainable = trainable and module.trainable_parameter_filter(module, path, value)
        name = path.removeprefix("layers.") if isinstance(module, Sequential) else path
        if isinstance(value, mx.array):
            yield Slot(prefix + name, root + path, holder, key, trainable)
        elif isinstance(value, Module):
            yield from slots(value, f"{prefix}{name}.", trainable, f"{root}{path}.")
        else:
            for inner in value if isinstance(value, dict) else range(len(value)):
                yield from visit(value, inner, f"{path}.{inner}", trainable)

    for key in module:
        yield from visit(module, key, key, trainable)


def group_tied(found: Sequence[Slot]) -> list[list[Slot]]:
    """The slots of each tensor, first the one whose name is stored.

    Only a shared module is a tie. One array in two places becomes two at the first update.
    """
    groups: dict[object, list[Slot]] = {}
    for slot in sorted(found, key=lambda slot: slot.name):
        groups.setdefault(slot.place, []).append(slot)
    return list(groups.values())


def inspect(tied: Sequence[Slot]) -> TensorInfo:
    """Describe the array in these slots, or refuse one that cannot be synced."""
    first = tied[0]
    array, holder = first.array, first.holder
    if array.dtype not in _DTYPES:
        raise ConfigurationError(
            f"The array {first.name!r} has the unsupported dtype {array.dtype}. Use floats or"
            " integers, or leave it out with MlxAdapter(model, keep_local=...)."
        )
    dtype = _DTYPES[array.dtype]
    role: Role = "frozen"
    if isinstance(holder, BatchNorm) and first.key in _STATISTICS:
        role = "buffer"
    elif any(slot.trainable for slot in tied):
        role = "trainable" if dtype in FLOAT_DTYPES else "buffer"
    axes, embedding = None, False
    if first.key == "weight":
        axes = next((_WEIGHT_AXES[c] for c in type(holder).__mro__ if c in _WEIGHT_AXES), None)
        embedding = isinstance(holder, Embedding)
    names = [slot.name for slot in tied]
    is_complex = array.dtype == mx.complex64
    return TensorInfo(names, dtype, array.shape, role, embedding, axes, complex=is_complex)
