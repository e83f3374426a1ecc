"""The spectral merge, against the same rule written with an SVD."""

import numpy as np
import pytest

from gradientmail.algorithms import MergeInputs
from gradientmail.algorithms.spectral import Spectral
from gradientmail.backends import Backend


def steep(*shape, seed=0):
    """Noise with one strong direction, as a mean of deltas has."""
    random = np.random.default_rng(seed)
    strong = np.outer(random.standard_normal(shape[0]), random.standard_normal(shape[1:]))
    return (random.standard_normal(shape) + 3 * strong.reshape(shape)).astype(np.float32)


def by_svd(matrix):
    left, values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    length = np.linalg.norm(values)
    values = values / length
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values) @ right * (length / np.linalg.norm(values))


def finish(backend, mean, merge=None, shares=(1.0,), **inputs):
    inputs = MergeInputs(shares, [1.0] * len(shares), shape=mean.shape, **inputs)
    result = (merge or Spectral()).finish(backend, [mean.flatten()], inputs)
    assert (result.dtype, result.shape) == (np.float32, (mean.size,))
    return result.reshape(mean.shape)


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "shape",
    [(48, 48), (32, 96), (96, 32), (8, 768), (768, 8), (2, 2), (16, 8, 3, 3), (16, 8, 5)],
    ids=str,
)
def test_matrices_lora_factors_and_convolutions_match_the_svd(backend, shape):
    mean = steep(*shape)
    assert_close(finish(backend, mean), by_svd(mean.reshape(shape[0], -1)).reshape(shape))


@pytest.mark.parametrize("factor", [1e-24, 1e15])
def test_the_size_of_a_delta_does_not_matter(backend, factor):
    mean = steep(20, 30)
    assert_close(finish(backend, mean * np.float32(factor)) / factor, by_svd(mean))


def test_it_evens_the_singular_values_out_and_keeps_the_norm(backend):
    mean = steep(32, 96)
    before, after = (np.linalg.svd(x, compute_uv=False) for x in (mean, finish(backend, mean)))
    assert before[0] / before[-1] > 25 and after[0] / after[-1] < 4
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before), rel=1e-4)


def test_each_stacked_expert_is_a_matrix_of_its_own_and_an_unused_one_stays_zero(backend):
    experts = np.stack([steep(64, 40), 100 * steep(64, 40, seed=1), np.zeros((64, 40), np.float32)])
    found = finish(backend, experts)
    assert_close(found[0], by_svd(experts[0]))
    assert_close(found[1], by_svd(experts[1]))
    assert not found[2].any()


def test_a_wide_matrix_goes_in_bands_along_its_shorter_side(backend):
    mean = steep(70, 50)
    expected = np.hstack([by_svd(band) for band in np.split(mean, [16, 33], axis=1)])
    assert_close(finish(backend, mean, Spectral(tile=20)), expected)


def test_a_matrix_of_rank_one_keeps_its_direction(backend):
    mean = np.outer(np.arange(1, 21), np.arange(-15, 15)).astype(np.float32)
    assert_close(finish(backend, mean), mean)


@pytest.mark.parametrize(
    ("mean", "inputs"),
    [
        (np.zeros((4, 5), np.float32), {}),
        (np.zeros((0, 4, 40), np.float32), {}),
        (np.array(3, np.float32), {}),
        (steep(1, 9)[0], {}),
        (steep(1, 9), {}),
        (steep(9, 1), {}),
        (steep(4, 5), {"embedding": True}),
        (steep(4, 5), {"parting": True}),
    ],
    ids=["zero", "empty", "scalar", "vector", "one row", "one column", "embedding", "parting"],
)
def test_it_is_the_mean_for(backend, mean, inputs):
    assert finish(backend, mean, shares=(0.5, 0.5), **inputs).tobytes() == mean.tobytes()


@pytest.mark.parametrize(
    ("shares", "cosine", "gain"),
    [
        ([1 / 16] * 16, None, 2),
        ([1 / 16] * 16, 0.5, 2),
        ([1 / 16] * 16, -0.15, 2**0.5),
        ([1 / 16] * 16, -0.9, 1),
        ([0.9, 0.1], None, (1 / 0.82) ** 0.25),
    ],
)
def test_the_gain_grows_with_the_learners_unless_the_round_opposes_the_momentum(
    backend, shares, cosine, gain
):
    mean, momentum = np.eye(2, dtype=np.float32), None
    if cosine is not None:
        sine = (1 - cosine**2) ** 0.5
        momentum = np.array([cosine, sine, sine, cosine], np.float32)
    assert_close(finish(backend, mean, shares=shares, momentum=momentum), gain * mean)


def test_a_tensor_crosses_to_the_backend_and_back_once_however_many_bands_it_has(backend):
    crossings = []

    class Counting(Backend):
        xp = backend.xp

        def from_numpy(self, array):
            crossings.append("there")
            return backend.from_numpy(array)

        def to_numpy(self, array):
            crossings.append("back")
            return backend.to_numpy(array)

    finish(Counting(), steep(300, 400), Spectral(tile=50))
    assert crossings == ["there", "back"]
