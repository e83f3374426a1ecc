"""The compiled loops behind ``fused``. Each reads and writes its arrays once, without the GIL.

They take ``int8`` or ``int4`` values as rows of bytes with one scale each, and tell the two apart
by the length of a row. Only sums of squares may be reordered: all else is the reference's IEEE
operations in the reference's order, and gives its bytes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from gradientmail.algorithms.outer import FLUSH
from gradientmail.codecs.integers import SMALLEST_SCALE, Int4, Int8
from gradientmail.serialization import Floats

Bytes: TypeAlias = NDArray[np.uint8]
F = TypeVar("F", bound=Callable[..., Any])

_IN = types.Array(types.float32, 1, "C", readonly=True)
_OUT = types.Array(types.float32, 1, "C")
_CODES_IN = types.Array(types.uint8, 2, "C", readonly=True)
_CODES_OUT = types.Array(types.uint8, 2, "C")

_INT8_GROUP = Int8.group
_INT4_GROUP = Int4.group
_INT8_PEAK = np.float32(Int8.peak)
_INT4_PEAK = np.float32(Int4.peak)
_FLUSH = np.float32(FLUSH)
_SMALLEST_SCALE = np.float32(SMALLEST_SCALE)


def _compiled(*arguments: Any, **options: Any) -> Callable[[F], F]:
    """With its ``arguments``' types, a loop is compiled now, and once for all kinds of array."""
    options |= {"nogil": True, "error_model": "numpy"}

    def decorate(function: F) -> F:
        if not arguments:
            # A helper is compiled into the loops that call it, and cached with them.
            return cast(F, numba.njit(**options)(function))
        try:
            return cast(F, numba.njit([arguments], cache=True, **options)(function))
        except Exception:
            # The cache may be read-only, full or damaged. Any other error comes again.
            return cast(F, numba.njit([arguments], **options)(function))

    return decorate


@_compiled(fastmath={"reassoc"})
def _square(row: Floats) -> np.float32:
    total = np.float32(0)
    for index in range(row.size):
        total += row[index] * row[index]
    return total


@_compiled(inline="always")
def _held(value: np.float32, bfloat16: bool) -> np.float32:
    if not bfloat16:
        return value
    bits = np.float32(value).view(np.uint32)
    # To the nearest, and ties to even. A model's NaN has no low bits, so it stays one.
    rounded = np.uint32((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000)
    return np.float32(rounded.view(np.float32))


@_compiled()
def _new_row(codes: Bytes) -> Floats:
    return np.zeros(_INT8_GROUP if codes.shape[1] == _INT8_GROUP else _INT4_GROUP, np.float32)


@_compiled()
def _decode(packed: Bytes, scale: np.float32, row: Floats) -> None:
    if packed.size == row.size:
        for index in range(packed.size):
            row[index] = np.float32(np.int8(packed[index])) * scale
        return
    high = row[packed.size :]
    for index in range(packed.size):
        row[index] = np.float32(np.int8((packed[index] & 15) - 8)) * scale
        high[index] = np.float32(np.int8((packed[index] >> 4) - 8)) * scale


@_compiled(_IN, _IN, types.boolean, _OUT)
def subtract(left: Floats, right: Floats, bfloat16: bool, out: Floats) -> float:
    """See ``Kernels.subtract``. Returns the squared norm."""
    square = 0.0
    # Going by way of a row lets the loops use vectors although ``out`` may be an input.
    row = np.empty(_INT8_GROUP, np.float32)
    for start in range(0, out.size, row.size):
        span = slice(start, start + row.size)
        minuend, subtrahend, result = left[span], right[span], out[span]
        for index in range(result.size):
            row[index] = _held(minuend[index], bfloat16) - _held(subtrahend[index], bfloat16)
        for index in range(result.size):
            result[index] = row[index]
        square += float(_square(result))
    return square


@_compiled(_IN, _IN, types.boolean, _CODES_IN, _IN, _OUT)
def shift(
    new: Floats, old: Floats, bfloat16: bool, codes: Bytes, scales: Floats, out: Floats
) -> None:
    """See ``Kernels.shift``."""
    row = _new_row(codes)
    for group in range(scales.size):
        _decode(codes[group], scales[group], row)
        span = slice(group * row.size, (group + 1) * row.size)
        minuend, subtrahend, result = new[span], old[span], out[span]
        for index in range(result.size):
            moved = _held(minuend[index], bfloat16) - _held(subtrahend[index], bfloat16)
            result[index] = moved + row[index]


@_compiled(_IN, _CODES_OUT, _OUT)
def encode(values: Floats, codes: Bytes, scales: Floats) -> None:
    """See ``Codec.encode``."""
    row = _new_row(codes)
    bits = row.view(np.int32)
    whole_bytes = row.size == _INT8_GROUP
    peak = _INT8_PEAK if whole_bytes else _INT4_PEAK
    high = row[row.size // 2 :]
    for group in range(scales.size):
        given = values[group * row.size : (group + 1) * row.size]
        for index in range(given.size):
            row[index] = given[index]
        row[given.size :] = 0
        # Magnitudes are in the order of their bits, and a maximum of integers uses vectors.
        largest = np.int32(0)
        for index in range(row.size):
            largest = max(largest, np.int32(bits[index] & 0x7FFFFFFF))
        scale = max(np.float32(np.int32(largest).view(np.float32)) / peak, _SMALLEST_SCALE)
        scales[group] = scale
        packed = codes[group]
        if whole_bytes:
            for index in range(packed.size):
                packed[index] = np.int32(np.rint(row[index] / scale))
        else:
            for index in range(packed.size):
                low_code = np.int32(np.rint(row[index] / scale)) + 8
                high_code = np.int32(np.rint(high[index] / scale)) + 8
                packed[index] = high_code * 16 + low_code


@_compiled(_CODES_IN, _IN, types.intp)
def square(codes: Bytes, scales: Floats, size: int) -> float:
    """The squared norm of the first ``size`` values."""
    total = 0.0
    row = _new_row(codes)
    for group in range(scales.size):
        _decode(codes[group], scales[group], row)
        total += float(_square(row[: size - group * row.size]))
    return total


@_compiled(_CODES_IN, _IN, types.float32, types.float32, types.boolean, _OUT)
def accumulate(
    codes: Bytes, scales: Floats, scale: np.float32, share: np.float32, first: bool, out: Floats
) -> float:
    """``out += values * scale * share``, or ``=`` for the ``first``. Returns the squared norm."""
    total = 0.0
    row = _new_row(codes)
    for group in range(scales.size):
        _decode(codes[group], scales[group], row)
        result = out[group * row.size : (group + 1) * row.size]
        total += float(_square(row[: result.size]))
        if first:
            for index in range(result.size):
                result[index] = row[index] * scale * share
        else:
            for index in range(result.size):
                result[index] += row[index] * scale * share
    return total


@_compiled(_CODES_IN, _IN, types.float32, types.float32, _IN, _IN, _OUT, _OUT)
def nesterov(
    codes: Bytes,
    scales: Floats,
    lr: np.float32,
    momentum: np.float32,
    weights: Floats,
    velocity: Floats,
    new_weights: Floats,
    new_velocity: Floats,
) -> None:
    """See ``Nesterov.step``. Without momentum, the velocities are not used."""
    row = _new_row(codes)
    for group in range(scales.size):
        _decode(codes[group], scales[group], row)
        span = slice(group * row.size, (group + 1) * row.size)
        if momentum:
            before, after = velocity[span], new_velocity[span]
            for index in range(after.size):
                speed = before[index] * momentum + row[index] + _FLUSH - _FLUSH
                after[index] = speed
                row[index] = speed * momentum + row[index]
        before, after = weights[span], new_weights[span]
        for index in range(after.size):
            after[index] = row[index] * -lr + before[index] + _FLUSH - _FLUSH
