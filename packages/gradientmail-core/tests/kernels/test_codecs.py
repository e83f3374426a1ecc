import numpy as np
import pytest

from gradientmail.backends import NumpyBackend
from gradientmail.codecs import BLOCK, codec_named
from gradientmail.codecs.sparse import _pack_bits

ALL = ["fp32", "bf16", "int8", "int4", "int2", "int1", "topk", "sparse"]


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def decode(backend, name, fields, size):
    blocks = [backend.to_numpy(block) for block in codec_named(name).decode(backend, fields, size)]
    assert [block.size for block in blocks[:-1]] == [BLOCK] * (len(blocks) - 1)
    return np.concatenate([np.empty(0, np.float32), *blocks])


def round_trip(backend, name, values):
    values = np.asarray(values, np.float32)
    return decode(backend, name, codec_named(name).encode(backend, values), values.size)


def test_bf16_rounds_to_the_nearest_even(backend):
    values = [1 + 2**-8, 1 + 3 * 2**-8, -3.14159]
    assert round_trip(backend, "bf16", values).tolist() == [1.0, 1 + 2**-6, -3.140625]


def test_int8_scales_by_the_largest_magnitude(backend):
    values = [-254, 100.9, 3.1, 0.9]
    assert round_trip(backend, "int8", values).tolist() == [-254, 100, 4, 0]


def test_int4_has_seven_levels_on_each_side(backend):
    values = np.zeros(256)
    values[[0, 1, 128, 255]] = [14, -5.1, -14, 2.9]
    assert round_trip(backend, "int4", values)[[0, 1, 2, 128, 255]].tolist() == [14, -6, 0, -14, 2]


def test_int1_gives_each_sign_the_mean_magnitude_of_its_group(backend):
    values = np.concatenate([[1, -3] * 128, [-10, 30, 20]])
    assert round_trip(backend, "int1", values).tolist() == [2, -2] * 128 + [-20, 20, 20]


def test_int2_has_two_magnitudes_in_the_ratio_one_to_three(backend):
    values = np.random.default_rng(0).choice([-6, -2, -2, 2, 2, 6], 300)
    np.testing.assert_allclose(round_trip(backend, "int2", values), values, rtol=1e-6)


@pytest.mark.parametrize(("name", "error"), [("int2", 0.35), ("int1", 0.61)])
def test_the_coarse_codecs_come_close_to_the_least_error_on_normal_values(backend, name, error):
    values = noise(2 * BLOCK + 77)
    lost = round_trip(backend, name, values) - values
    assert np.linalg.norm(lost) <= error * np.linalg.norm(values)


@pytest.mark.parametrize("name", ["int2", "int1"])
def test_the_coarse_codecs_decode_nothing_subnormal(backend, name):
    assert not round_trip(backend, name, noise(300) * np.float32(1e-38)).any()


def test_topk_keeps_the_64_largest_of_a_chunk_at_two_magnitudes(backend):
    values = np.full(4096, 0.01)
    values[100:132], values[4000:4032] = [9, -11] * 16, [-1, 3] * 16
    expected = np.zeros(4096)
    expected[100:132], expected[4000:4032] = [10, -10] * 16, [-2, 2] * 16
    assert round_trip(backend, "topk", values).tolist() == expected.tolist()


@pytest.mark.parametrize("size", [0, 1, 63, 257, 4097, BLOCK + 5])
@pytest.mark.parametrize("name", ALL)
def test_zeros_and_constants_of_any_size_come_back(backend, name, size):
    assert round_trip(backend, name, np.zeros(size)).tolist() == [0] * size
    decoded = round_trip(backend, name, np.full(size, -0.75))
    kept = np.arange(size) % 4096 < (64 if name == "topk" else 4096)
    np.testing.assert_allclose(decoded, -0.75 * kept, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "error"), [("fp32", 0), ("sparse", 0), ("bf16", 0.002), ("int8", 0.01), ("int4", 0.14)]
)
def test_noise_comes_back_within_the_codecs_error(backend, name, error):
    values = noise(2 * BLOCK + 77) * (noise(2 * BLOCK + 77, seed=1) > 0)
    lost = round_trip(backend, name, values) - values
    assert np.linalg.norm(lost) <= error * np.linalg.norm(values)


@pytest.mark.parametrize("name", ALL)
def test_every_backend_decodes_to_the_same_bytes(backend, name):
    values = noise(BLOCK + 999) * (noise(BLOCK + 999, seed=1) > 0)
    fields = codec_named(name).encode(backend, values)
    reference = decode(NumpyBackend(), name, fields, values.size)
    assert decode(backend, name, fields, values.size).tobytes() == reference.tobytes()


@pytest.mark.parametrize(
    ("name", "ratio"),
    [("bf16", 2), ("int8", 3.9), ("int4", 7.5), ("int2", 15), ("int1", 28), ("topk", 100)],
)
def test_a_codec_is_as_small_as_it_says(name, ratio):
    codec, values = codec_named(name), noise(BLOCK)
    size = sum(field.nbytes for field in codec.encode(NumpyBackend(), values).values())
    assert size * ratio <= values.nbytes
    assert size == codec.bits * BLOCK / 8


@pytest.mark.parametrize(
    ("position", "offset", "problem"),
    [(1, 0, "repeated"), (0, 5, "out of order"), (63, 100, "out of range")],
)
def test_topk_refuses_bad_indices(position, offset, problem):
    fields = dict(codec_named("topk").encode(NumpyBackend(), noise(100)))
    offsets = np.arange(64)
    offsets[position] = offset
    with pytest.raises(ValueError, match=problem):
        decode(NumpyBackend(), "topk", {**fields, "offsets": _pack_bits(offsets, 12)}, 100)


@pytest.mark.parametrize(
    ("counts", "offsets", "problem"),
    [
        ([2, 0], [7, 7], "repeated"),
        ([2, 0], [7, 3], "out of order"),
        ([2, 0], [7, 4096], "out of range"),
        ([1, 1], [7, 1000], "out of range"),
        ([60000, 0], [7, 8], "do not add up"),
    ],
)
def test_a_union_refuses_bad_indices(counts, offsets, problem):
    fields = {
        "counts": np.array(counts, np.uint16),
        "offsets": np.array(offsets, np.uint16),
        "values": np.ones(2, np.float32),
    }
    with pytest.raises(ValueError, match=problem):
        decode(NumpyBackend(), "sparse", fields, 5000)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("int8", "scales"),
        ("int4", "scales"),
        ("int2", "scales"),
        ("int1", "scales"),
        ("topk", "levels"),
        ("sparse", "values"),
    ],
)
def test_scales_and_sparse_values_must_be_finite(name, field, bad):
    fields = dict(codec_named(name).encode(NumpyBackend(), noise(5000) * (noise(5000, 1) > 1)))
    fields[field] = np.full_like(fields[field], bad)
    with pytest.raises(ValueError, match="not finite"):
        decode(NumpyBackend(), name, fields, 5000)
