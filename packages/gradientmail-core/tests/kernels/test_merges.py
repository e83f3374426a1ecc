import numpy as np
import pytest

from gradientmail.algorithms import (
    ClippedMean,
    Median,
    MergeInputs,
    RadialDirectional,
    TrimmedMean,
    WeightedMean,
)
from gradientmail.algorithms.merges import SparseMean


def merged(backend, merge, deltas, shares=None, embedding=False):
    """The merge, fed in two blocks as a stream would be."""
    deltas = np.array(deltas, np.float32)
    norms = np.linalg.norm(deltas, axis=1).tolist()
    inputs = MergeInputs(shares or [1 / len(deltas)] * len(deltas), norms, embedding)
    blocks = [
        merge.combine(backend.xp, [backend.from_numpy(delta[half]) for delta in deltas], inputs)
        for half in (slice(0, 1), slice(1, None))
    ]
    drafts = [
        np.concatenate([backend.to_numpy(b) for b in draft]) for draft in zip(*blocks, strict=True)
    ]
    return merge.finish(backend, drafts, inputs).tolist()


def test_the_mean_follows_the_shares(backend):
    assert merged(backend, WeightedMean(), [[4, 8], [0, -4]], [0.25, 0.75]) == [1, -1]


def test_rda_gives_the_mean_norm_in_the_mean_direction(backend):
    # The norms average to 3/7 * 7 + 4/7 * 14 = 11, and the directions to (3, 4) / 5.
    result = merged(backend, RadialDirectional(), [[7, 0], [0, 14]], [3 / 7, 4 / 7])
    assert result == pytest.approx([6.6, 8.8], rel=1e-6)


@pytest.mark.parametrize(
    ("deltas", "embedding", "mean"),
    [
        ([[2, 0], [0, 4]], True, [1, 2]),
        ([[2, 4], [0, 0]], False, [1, 2]),
        ([[3, 4], [-6, -8]], False, [-1.5, -2]),
    ],
    ids=["an embedding", "a zero norm", "directions that cancel"],
)
def test_rda_falls_back_to_the_mean_for(backend, deltas, embedding, mean):
    assert merged(backend, RadialDirectional(), deltas, embedding=embedding) == mean


def test_clipping_shortens_deltas_to_the_median_norm(backend):
    result = merged(backend, ClippedMean(), [[3, 0], [0, 6], [6000, 0]])
    assert result == pytest.approx([3, 2])


def test_the_median_ignores_an_outlier_at_each_coordinate(backend):
    assert merged(backend, Median(), [[1, 900], [2, 20], [-900, 10]]) == [1, 20]
    assert merged(backend, Median(), [[1, 900], [2, 20], [-900, 10], [4, 0]]) == [1.5, 15]


def test_the_trimmed_mean_drops_both_ends(backend):
    deltas = [[1, 5], [2, 900], [6, 7], [-900, 9], [900, -3]]
    assert merged(backend, TrimmedMean(0.2), deltas) == [3, 7]


def test_the_sparse_merge_averages_each_value_over_those_who_sent_it(backend):
    assert merged(backend, SparseMean(), [[6, 2, 0], [0, 4, 0], [0, 0, 0]]) == pytest.approx(
        [6, 3, 0]
    )
    unequal = merged(backend, SparseMean(), [[6, 2, 0], [0, 6, 8]], shares=[0.75, 0.25])
    assert unequal == pytest.approx([6, 3, 8])
