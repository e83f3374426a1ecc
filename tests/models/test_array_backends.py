"""What the kernels ask of a backend, against the Array API's reference implementation."""

from concurrent.futures import ThreadPoolExecutor

import array_api_strict
import numpy as np
import pytest

from gradientmail import plugins
from gradientmail.serialization import DTYPES

# Halves, so that every sum is exact, with ties for rounding and for sorting.
VALUES = (np.random.default_rng(0).integers(-9, 10, (4, 64)) / 2).astype(np.float32)
VALUES.flags.writeable = False


def in_place(xp, x):
    y = x * 2
    y += 1
    y *= x
    y /= 4
    y[1:3, :] = x[:2, :]
    return y


CALLS = {
    "in place": in_place,
    "scalars": lambda xp, x: 1 - (0.5 * x[:, ::2]) ** 2,
    "abs sqrt sign": lambda xp, x: xp.sqrt(xp.abs(x * x)) * xp.sign(x),
    "round": lambda xp, x: xp.round(x),
    "max min": lambda xp, x: xp.max(x, axis=1, keepdims=True) - xp.min(x, axis=0) + xp.max(x),
    "sum mean": lambda xp, x: xp.sum(x, axis=-1, keepdims=True) + xp.mean(x, axis=0),
    "sum dtype": lambda xp, x: xp.sum(xp.astype(x > 0, xp.uint8), axis=1, dtype=xp.int32),
    "astype": lambda xp, x: xp.astype(xp.astype(x, xp.int8), xp.float32, copy=False),
    "bits": lambda xp, x: (xp.astype(xp.abs(x), xp.uint8) << 4 | 3) >> 1 & 15,
    "reshape": lambda xp, x: xp.reshape(x, (-1, 8)),
    "where": lambda xp, x: xp.where(xp.astype(x, xp.bool), x, 1.0),
    "maximum minimum": lambda xp, x: xp.minimum(xp.maximum(x, -1.0), x[:1, :]),
    "clip": lambda xp, x: xp.clip(x, min=-1, max=2) + xp.clip(x, min=0.0) + xp.clip(x),
    "clip integers": lambda xp, x: xp.clip(xp.astype(x, xp.int8), max=2),
    "sort": lambda xp, x: xp.sort(x) - xp.sort(x, axis=0, descending=True),
    "argsort": lambda xp, x: xp.astype(xp.argsort(x, axis=1) - 5, xp.float32),
    "argsort descending": lambda xp, x: xp.astype(xp.argsort(x, descending=True), xp.int32),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argsort(x)[:, -3:], axis=1),
    "stack concat": lambda xp, x: xp.concat((xp.stack((x, -x), axis=-1),) * 2, axis=1),
    "vecdot": lambda xp, x: xp.vecdot(x, x),
    "zeros_like": lambda xp, x: xp.zeros_like(x, dtype=xp.int32),
}


@pytest.fixture(params=["torch", "mlx"])
def backend(request):
    pytest.importorskip(request.param)
    return plugins.factories("backends")[request.param]()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_backend_follows_the_standard_on_a_worker_thread(backend, call):
    expected = np.from_dlpack(call(array_api_strict, array_api_strict.asarray(VALUES)))
    with ThreadPoolExecutor(1) as worker:
        found = worker.submit(
            lambda: backend.to_numpy(call(backend.xp, backend.from_numpy(VALUES)))
        )
    np.testing.assert_array_equal(found.result(), expected, strict=True)


# MLX has no float8. Only buffers and frozen tensors have it, and those never reach a backend.
CROSSING = {name: dtype for name, dtype in DTYPES.items() if not name.startswith("F8_")}


@pytest.mark.parametrize("dtype", CROSSING.values(), ids=CROSSING)
@pytest.mark.parametrize("index", [np.s_[...], np.s_[::-1, 1::3], np.s_[:0], np.s_[0, 0, ...]])
def test_arrays_cross_to_a_backend_and_back_unchanged(backend, dtype, index):
    array = np.abs(VALUES).astype(dtype)[index]
    np.testing.assert_array_equal(backend.to_numpy(backend.from_numpy(array)), array, strict=True)
