"""Every way of making a pass gives what NumPy gives on one thread."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradientmail import plugins
from gradientmail.algorithms import MergeInputs, Nesterov, WeightedMean
from gradientmail.backends import NumpyBackend
from gradientmail.codecs import BLOCK, codec_named
from gradientmail.codecs.floats import Fp32
from gradientmail.errors import CorruptObjectError
from gradientmail.kernels import Encoded, kernels_for
from gradientmail.kernels.threads import spread

REFERENCE = kernels_for(NumpyBackend())


@pytest.fixture(scope="module")
def fused():
    pytest.importorskip("numba")
    return kernels_for(plugins.factories("backends")["numba"]())


class WideBlocks(NumpyBackend):
    """Works in blocks as a device does, and counts its transfers."""

    block = 4 * BLOCK
    transfers = 0

    def to_numpy(self, array):
        self.transfers += 1
        return array


def values(seed, size):
    """From subnormal to large, with zeros and with ties of the codecs' and bfloat16's rounding."""
    random = np.random.default_rng(seed)
    array = random.standard_normal(size) * np.logspace(-44, 8, size)
    array[random.random(size) < 0.1] = 0
    array[size // 2 : size // 2 + 600] = (np.arange(600)[: size - size // 2] % 255 - 127) / 2
    array[-1:] = 1 + 2**-8
    return array.astype(np.float32)


def encoded(name, array):
    codec = codec_named(name)
    return Encoded("key", codec, codec.encode(NumpyBackend(), array), array.size)


def passes(kernels, codec, dtype, momentum, seed, size):
    """The bytes of all that the kernels write, and their norms."""
    first, second, third = (values(seed + offset, size) for offset in range(3))
    outs = [np.empty(size, np.float32) for _ in range(7)]
    delta = encoded(codec, third)
    norms = [kernels.subtract(first, second, dtype, outs[0]), kernels.norm(delta)]
    kernels.shift(first, second, dtype, delta, outs[1])
    inputs = MergeInputs([0.3, 0.7], [1, 1])
    pair = [delta, encoded(codec, first)]
    norms += kernels.combine(WeightedMean(), pair, [1, 0.9], inputs, outs[2])[0]
    optimizer = Nesterov(0.7, momentum)
    count = 1 + optimizer.slots
    kernels.replay(delta, optimizer, [first], outs[3 : 3 + count])
    kernels.replay(delta, optimizer, [first, second][:count], outs[3 + count : 3 + 2 * count])
    fields = kernels.encode(codec_named(codec), first)
    written = [*outs[: 3 + 2 * count], *(fields[name] for name in sorted(fields))]
    return [(array.dtype, array.tobytes()) for array in written], norms


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    codec=st.sampled_from(["int8", "int4", "int2"]),
    dtype=st.sampled_from(["F32", "BF16", "F16"]),
    momentum=st.sampled_from([0.0, 0.9]),
    seed=st.integers(0, 100),
    size=st.integers(1, 3000) | st.just(BLOCK + 300),
)
def test_the_fused_kernels_give_the_bytes_of_the_reference(
    fused, codec, dtype, momentum, seed, size
):
    with np.errstate(all="ignore"):
        theirs, their_norms = passes(fused, codec, dtype, momentum, seed, size)
        ours, our_norms = passes(REFERENCE, codec, dtype, momentum, seed, size)

    assert theirs == ours
    np.testing.assert_allclose(their_norms, our_norms, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_fused_subtraction_in_place_shows_a_broken_weight(fused, dtype, broken):
    weights = np.ones(1000, np.float32)
    weights[700] = broken

    assert not np.isfinite(fused.subtract(np.zeros(1000, np.float32), weights, dtype, weights))
    assert weights[0] == weights[-1] == -1


def test_the_fused_kernels_refuse_short_fields_and_read_unaligned_ones(fused):
    whole = encoded("int8", values(0, 2000))
    scales = np.frombuffer(b"\0" + whole.fields["scales"].tobytes(), np.float32, offset=1)
    shifted = Encoded("key", whole.codec, {**whole.fields, "scales": scales}, 2000)
    assert fused.norm(shifted) == fused.norm(whole)

    with pytest.raises(CorruptObjectError, match="holds the fields"):
        fused.norm(Encoded("key", whole.codec, whole.fields, 3000))


@pytest.mark.parametrize("codec", ["fp32", "bf16", "int8", "int4", "int2", "topk"])
def test_wider_blocks_give_the_same_bytes(codec):
    arguments = (codec, "F32", 0.9, 0, 5 * BLOCK + 300)

    assert passes(kernels_for(WideBlocks()), *arguments)[0] == passes(REFERENCE, *arguments)[0]


def test_wider_blocks_spare_transfers_also_with_a_codec_that_knows_nothing_of_them():
    class Narrow(Fp32):
        def decode(self, backend, fields, size):
            return super().decode(NumpyBackend(), fields, size)

    backend = WideBlocks()
    update = values(0, 8 * BLOCK + 1)
    out = np.empty_like(update)
    narrow = Encoded("key", Narrow(), {"values": update}, update.size)
    kernels_for(backend).replay(narrow, None, [out], [out])

    assert (backend.transfers, out.tobytes()) == (3, update.tobytes())


def test_work_is_shared_by_threads_and_followed_up_in_order():
    followed = []
    second_is_done = threading.Event()

    def work(item):
        if item == 0:
            assert second_is_done.wait(60)
        if item == 2:
            second_is_done.set()
        return item * 10

    assert spread(work, range(4), threads=2, then=followed.append) == [0, 10, 20, 30]
    assert followed == [0, 1, 2, 3]


def test_an_error_on_any_thread_reaches_the_caller():
    both_began = threading.Barrier(2)
    caller = threading.current_thread()

    def work(item):
        both_began.wait(60)
        if threading.current_thread() is not caller:
            raise KeyError(item)

    with pytest.raises(KeyError):
        spread(work, range(2), threads=2)
