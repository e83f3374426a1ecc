"""The kernels' array backend on MLX."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend, Namespace
from gradientmail_mlx._transfer import as_array, as_numpy


class _Standard:
    """``mlx.core``, with the Array API's signatures and results where MLX has others."""

    bool = mx.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    @staticmethod
    def astype(x: mx.array, dtype: mx.Dtype, /, *, copy: object = True) -> mx.array:
        return x if not copy and x.dtype == dtype else mx.array(x.astype(dtype))

    @staticmethod
    def clip(x: mx.array, /, min: Array = None, max: Array = None) -> mx.array:
        if min is None and max is None:
            return mx.array(x)
        return mx.clip(x, min, max).astype(x.dtype)

    @staticmethod
    def sum(
        x: mx.array,
        /,
        *,
        axis: int | Sequence[int] | None = None,
        dtype: mx.Dtype | None = None,
        keepdims: Any = False,
    ) -> mx.array:
        if dtype is None:
            return mx.sum(x, axis, keepdims)
        return mx.sum(x.astype(dtype), axis, keepdims).astype(dtype)

    @staticmethod
    def concat(arrays: Sequence[mx.array], /, *, axis: int | None = 0) -> mx.array:
        return mx.concatenate(list(arrays), axis)

    @staticmethod
    def stack(arrays: Sequence[mx.array], /, *, axis: int = 0) -> mx.array:
        return mx.stack(list(arrays), axis)

    @staticmethod
    def sort(
        x: mx.array, /, *, axis: int = -1, descending: object = False, stable: object = True
    ) -> mx.array:
        ascending = mx.sort(x, axis)
        return mx.flip(ascending, axis) if descending else ascending

    @staticmethod
    def argsort(
        x: mx.array, /, *, axis: int = -1, descending: object = False, stable: object = True
    ) -> mx.array:
        # MLX's indices are unsigned, and arithmetic on them would wrap or widen.
        if not descending:
            return mx.argsort(x, axis).astype(mx.int32)
        # Sorting the mirror image keeps equal values in their order, as a stable sort must.
        mirrored = mx.argsort(mx.flip(x, axis), axis).astype(mx.int32)
        return x.shape[axis] - 1 - mx.flip(mirrored, axis)


class MlxBackend(Backend):
    """Runs merges and codecs on MLX's default device."""

    _xp = _Standard()

    @property
    def xp(self) -> Namespace:
        return self._xp

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return as_array(array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return as_numpy(array)
