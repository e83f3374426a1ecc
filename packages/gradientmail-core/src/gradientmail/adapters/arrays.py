"""Views of a tensor that every adapter needs, whatever its framework."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE_SIZE = 256
_COMPLEX = " as pairs"


def as_pairs(array: NDArray[Any]) -> NDArray[Any]:
    """A view of a complex array as real, with a last axis of two. Others pass through."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def as_complex(pairs: NDArray[Any]) -> NDArray[Any]:
    """The inverse of ``as_pairs``."""
    return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]


def without_complex(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Named arrays in dtypes that a run can store. The names of complex ones are marked."""
    return {
        name + _COMPLEX if array.dtype.kind == "c" else name: as_pairs(array)
        for name, array in arrays.items()
    }


def with_complex(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The inverse of ``without_complex``."""
    return {
        name.removesuffix(_COMPLEX): as_complex(array) if name.endswith(_COMPLEX) else array
        for name, array in arrays.items()
    }


def spread(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """What to subscript a tensor with to get a few hundred values from all over it."""
    index = [slice(None)] * len(shape)
    wanted = float(_SAMPLE_SIZE)
    # The short axes come first, and leave what they cannot use to the long ones.
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        count = max(min(shape[axis], round(wanted ** (1 / (len(shape) - done)))), 1)
        index[axis] = slice(None, None, max(math.ceil(shape[axis] / count), 1))
        wanted /= count
    return tuple(index)


def sample_array(array: NDArray[Any]) -> NDArray[np.float32]:
    """``Adapter.sample`` for one NumPy array."""
    with np.errstate(over="ignore"):
        return np.array(array[spread(array.shape)], np.float32).reshape(-1)
