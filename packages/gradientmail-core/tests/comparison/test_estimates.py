"""The difference and its interval: by hand, against SciPy, and by how often it holds the truth."""

import numpy as np
import pytest
from scipy import stats

from gradientmail.comparison import Scores, compare
from gradientmail.errors import ConfigurationError


def versus_zero(differences, clusters=None, groups=None, **options):
    labels = {"clusters": clusters, "groups": groups}
    zeros = Scores.of(np.zeros(len(differences)), **labels)
    return compare(zeros, Scores.of(differences, **labels), **options)


def simulate(rng, count, largest):
    """Differences whose true mean is zero, and that move together within a cluster."""
    clusters = np.repeat(np.arange(count), rng.integers(1, largest + 1, count))
    return rng.normal(size=count)[clusters] + rng.normal(size=len(clusters)), clusters


def coverage(count, largest, trials, use_clusters=True):
    rng, held = np.random.default_rng(count), 0
    for _ in range(trials):
        differences, clusters = simulate(rng, count, largest)
        found = versus_zero(differences, clusters if use_clusters else None, resamples=1000)
        low, high = found.overall.interval
        held += low <= 0 <= high
    return held / trials


def test_the_difference_is_b_minus_a_over_examples_paired_by_id():
    a = Scores.of([1, 2, 6], ids="xyz", clusters="ppq", groups="ggh")
    b = Scores.of([3, 2, 7], ids="zxy", clusters="qpp", groups="hgg")

    result = compare(a, b)

    overall = result.overall
    assert (overall.mean_a, overall.mean_b, overall.difference) == (3, 4, 1)
    assert (overall.examples, overall.clusters) == (3, 2)
    assert {name: found.difference for name, found in result.groups.items()} == {"g": 3, "h": -3}


def test_pairing_cancels_how_hard_each_example_is():
    hardness = np.random.default_rng(0).normal(0, 100, 50)
    interval = compare(Scores.of(hardness), Scores.of(hardness + 0.5)).overall.interval
    assert interval == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(("count", "largest"), [(10, 1), (12, 8), (40, 8)])
def test_the_interval_holds_the_truth_about_95_times_in_100(count, largest):
    assert 0.925 <= coverage(count, largest, trials=800) <= 0.975


def test_leaving_the_clusters_out_would_not():
    assert coverage(12, 8, trials=200, use_clusters=False) < 0.85


@pytest.mark.parametrize("count", [12, 150])
def test_the_interval_is_scipys_percentile_interval_at_the_expanded_level(count):
    differences, clusters = simulate(np.random.default_rng(1), count, 8)
    differences = np.exp(differences / 2)  # Skewed, so that a symmetric interval would differ.
    sums, sizes = np.bincount(clusters, differences), np.bincount(clusters)
    n = sizes.sum() ** 2 / (sizes**2).sum()
    level = 1 - 2 * stats.norm.sf(np.sqrt(n / (n - 1)) * stats.t.ppf(0.975, n - 1))
    low, high = stats.bootstrap(
        (sums, sizes),
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        confidence_level=level,
        n_resamples=40_000,
        rng=0,
    ).confidence_interval

    interval = versus_zero(differences, clusters, resamples=40_000).overall.interval

    assert interval == pytest.approx((low, high), abs=0.02 * (high - low))


def test_on_normal_data_it_is_the_paired_t_interval():
    a, b = np.random.default_rng(2).normal(size=(2, 20))
    low, high = stats.ttest_rel(b, a).confidence_interval()
    interval = compare(Scores.of(a), Scores.of(b), resamples=40_000).overall.interval
    assert interval == pytest.approx((low, high), abs=0.03 * (high - low))


def test_the_seed_alone_decides_the_draws_and_the_order_of_rows_does_not():
    rng = np.random.default_rng(3)
    values, clusters = simulate(rng, 30, 5)
    order = rng.permutation(len(values))
    shuffled = [
        Scores.of(v[order], ids=order, clusters=clusters[order]) for v in (values * 0, values)
    ]

    first = versus_zero(values, clusters).overall

    assert compare(*shuffled).overall == first
    assert versus_zero(values, clusters, seed=np.int64(1)).overall.interval != first.interval


def test_a_group_is_judged_on_its_own_examples_and_its_own_clusters():
    values = np.random.default_rng(4).normal(size=59)
    result = versus_zero(values, groups=["large"] * 50 + ["small"] * 9)

    assert result.groups["large"] == versus_zero(values[:50]).overall
    assert result.groups["small"].interval is None
    assert "too few clusters: 9" in result.groups["small"].no_interval


@pytest.mark.parametrize("clusters", [np.arange(900) % 9, np.minimum(np.arange(900), 20)])
def test_many_examples_in_few_clusters_give_no_interval(clusters):
    overall = versus_zero(np.arange(900), clusters).overall
    assert (overall.difference, overall.interval) == (449.5, None)
    assert "too few clusters" in overall.no_interval


def test_letter_case_matters_only_among_ids_that_need_it():
    a = Scores.of([1, 2, 3], ids=["q", "Q", "r"], groups=["Math", "math", "Math"])
    b = Scores.of([4, 4, 4], ids=["R", "Q", "q"], groups=["MATH"] * 3)
    assert {name: found.examples for name, found in compare(a, b).groups.items()} == {"Math": 3}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": "xyw"}, "only A has 'z'; only B has 'w'"),
        ({"ids": "xyy"}, "B has duplicate ids: 'y'"),
        ({"ids": ["x", " ", "z"]}, "example 2 has no id"),
        ({"ids": "xy"}, "3 scores but 2 ids"),
        ({"clusters": "pqq"}, "clusters differ: 'y' is in 'p' in A, and in 'q' in B"),
        ({"clusters": None}, "Only A has clusters"),
        ({"clusters": ["p", None, "q"]}, "no cluster for 'y'"),
        ({"groups": "ggg"}, "Only B has groups"),
        ({"values": [1, np.nan, -np.inf]}, "not finite.*'y', 'z'"),
        ({"values": [1, 2, 1e308]}, "above 1e.100, for 'z'"),
        ({"values": [1, None, 3]}, "one number for each"),
        ({"values": []}, "no scores"),
    ],
)
def test_scores_that_cannot_be_paired_are_refused(change, words):
    usual = {"values": [1, 2, 3], "ids": "xyz", "clusters": "ppq"}
    with pytest.raises(ConfigurationError, match=words):
        compare(Scores.of(**usual, name="A"), Scores.of(**usual | change, name="B"))


@pytest.mark.parametrize("options", [{"seed": -1}, {"seed": 0.5}, {"resamples": 10}])
def test_an_impossible_option_is_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        versus_zero([1, 2], **options)
