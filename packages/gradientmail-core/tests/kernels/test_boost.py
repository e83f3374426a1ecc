"""The boosted merge goes further than the mean only while the rounds bear that out."""

import math

import numpy as np
import pytest

from gradientmail.algorithms import MergeInputs
from gradientmail.algorithms.boost import Boost, Boosted, Booster
from gradientmail.algorithms.spectral import cosine
from gradientmail.backends import NumpyBackend

SHAPE = (24, 32)
STEEP = (np.random.default_rng(0).normal(size=SHAPE) * np.geomspace(1, 0.01, 32)).astype("f4")
ACROSS = np.roll(STEEP, 16, axis=1)


def boost(mean, momentum, before=None, learners=4, steps=3, rate=1.0, cycles_left=math.inf, **more):
    """The boosted mean, and the booster that made it."""
    shares = [1 / learners] * learners
    booster = Booster(Boosted(), before or Boost(), 1, shares, steps, rate, cycles_left, **more)
    inputs = MergeInputs(shares, shares, shape=mean.shape, momentum=momentum.flatten())
    booster.apply(NumpyBackend(), 0, boosted := mean.flatten(), inputs)
    return boosted.reshape(mean.shape), booster


def after_rates(rates, level=2.0):
    state = Boost(levels=(level,))
    for rate in rates:
        state = boost(STEEP, STEEP, state, rate=rate)[1].after
    return state


def gain(boosted, mean=STEEP):
    return np.linalg.norm(boosted) / np.linalg.norm(mean)


@pytest.mark.parametrize(("learners", "flattened_gain"), [(2, 5 / 3), (4, 2.5), (16, 4)])
def test_rounds_that_go_on_in_one_direction_earn_a_bounded_gain(learners, flattened_gain):
    state = None
    for _ in range(20):
        boosted, booster = boost(STEEP, STEEP, state, learners)
        state = booster.after

    assert state.levels == (round(math.sqrt(learners), 3),)
    assert gain(boosted) == pytest.approx(math.sqrt(learners) * flattened_gain, rel=0.01)
    assert booster.momentum_share == 1


def test_a_round_that_undoes_the_last_takes_the_mean_and_halves_the_level():
    boosted, booster = boost(STEEP, -STEEP, Boost(levels=(2.0,)))

    assert (boosted == STEEP).all()
    assert booster.after.levels == (1.0,) and booster.momentum_share < 1e-5


def test_rounds_that_do_not_confirm_each_other_fall_back_to_the_mean():
    state = Boost(levels=(2.0,))
    for _ in range(25):
        boosted, booster = boost(STEEP, np.zeros_like(STEEP), state)
        state = booster.after

    assert state.levels == (0.0,) and (boosted == STEEP).all()


@pytest.mark.parametrize(("steps", "rises"), [(3, False), (30, True)])
def test_deltas_of_few_steps_must_agree_more_before_the_gain_rises(steps, rises):
    momentum = STEEP + 2 * ACROSS
    assert 0.35 < cosine(STEEP.ravel(), momentum.ravel()) < 0.5

    _, booster = boost(STEEP, momentum, Boost(levels=(1.0,)), steps=steps)

    assert (booster.after.levels[0] > 1) == rises


def test_less_agreement_raises_the_gain_if_the_learners_momentum_is_short():
    _, booster = boost(STEEP, STEEP + 2 * ACROSS, Boost(levels=(1.0,)), memory=3)
    assert booster.after.levels[0] > 1.2


@pytest.mark.parametrize(("memory", "cycles", "level"), [(10, 20, 0.5), (3, 400, 0.5), (3, 20, 1)])
def test_a_first_round_goes_further_if_the_job_and_the_momentum_are_short(memory, cycles, level):
    _, booster = boost(STEEP, np.zeros_like(STEEP), cycles_left=cycles, memory=memory)
    assert booster.after.levels == (level,)


@pytest.mark.parametrize(
    ("steps", "last_step", "most"),
    [(16, 0.1, 1), (16, 1, 2), (16, 10, 5), (15, 1, 2.1), (8, 1, 4), (8, 0.1, 2), (64, 2, 2.38)],
)
def test_a_boosted_step_at_most_doubles_in_sixteen_steps(steps, last_step, most):
    boosted, _ = boost(STEEP, last_step * STEEP, Boost(levels=(2.0,)), steps=steps)
    assert 0.8 * most < gain(boosted) < 1.001 * most


def test_a_level_rises_more_slowly_with_long_deltas_and_falls_as_fast():
    def after(momentum, steps):
        return boost(STEEP, momentum, Boost(levels=(0.5,)), steps=steps)[1].after.levels[0]

    assert (after(STEEP, 16), after(STEEP, 64)) == (1.0, 0.625)
    assert after(-STEEP, 16) == after(-STEEP, 64) == 0.25


def test_long_deltas_that_shrink_quickly_go_no_further_than_their_sum_would():
    before = Boost(levels=(2.0,), peak=1.0, calm=1.0)
    boosted, _ = boost(STEEP, 10 * STEEP, before, steps=40, rate=0.25)
    assert 1 < gain(boosted) <= 1 / (1 - 0.25)


def test_a_mean_that_is_flat_already_gets_neither_a_gain_nor_momentum():
    flat = np.linalg.qr(STEEP.T)[0].T.copy()

    boosted, booster = boost(flat, flat + ACROSS / 2, Boost(levels=(1.0,)))

    np.testing.assert_allclose(boosted, flat)
    assert booster.momentum_share < 1e-5


def test_a_lora_factor_gets_the_whole_gain_although_it_is_nearly_flat():
    factor = np.random.default_rng(0).normal(size=(8, 768)).astype("f4")
    boosted, _ = boost(factor, factor, Boost(levels=(2.0,)))
    assert gain(boosted, factor) == pytest.approx(2 * 2.5, rel=0.01)


@pytest.mark.parametrize(("cycles_left", "share"), [(9, 1), (2, 0.5), (0, 0)])
def test_the_boost_fades_over_a_budgets_last_cycles(cycles_left, share):
    whole, _ = boost(STEEP, STEEP, Boost(levels=(2.0,)))

    boosted, _ = boost(STEEP, STEEP, Boost(levels=(2.0,)), cycles_left=cycles_left)

    np.testing.assert_allclose(boosted, STEEP + share * (whole - STEEP), atol=1e-5)


def test_values_that_nobody_changed_stay_as_they_are():
    mask = np.random.default_rng(1).random(SHAPE) < 0.3

    boosted, _ = boost(STEEP * mask, STEEP, Boost(levels=(2.0,)))

    assert boosted[mask].all() and not boosted[~mask].any()


def test_deltas_that_fell_and_then_double_lower_the_ceiling_which_lifts_slowly():
    swing = [1.0, 0.5, 0.8, 1.1]
    assert after_rates(swing).levels == (1.0,)
    assert 1.1 < after_rates(swing + [1.1] * 10).levels[0] < 1.3
    assert after_rates(swing + [1.1] * 80).ceiling is None


def test_the_level_stays_down_after_the_whole_fragment_has_turned_back():
    state = Boost(levels=(2.0,))
    for momentum in (-STEEP, STEEP, STEEP, STEEP):
        state = boost(STEEP, momentum, state)[1].after
    assert 1 < state.levels[0] < 1.1


def test_one_tensor_that_turns_back_sets_no_ceiling_for_the_others():
    shares = [0.25] * 4
    booster = Booster(Boosted(), Boost(levels=(2.0, 2.0)), 2, shares, 3, 1.0, math.inf)
    for tensor, momentum in enumerate((-STEEP, STEEP)):
        inputs = MergeInputs(shares, shares, shape=SHAPE, momentum=momentum.flatten())
        booster.apply(NumpyBackend(), tensor, STEEP.flatten(), inputs)
    assert (booster.after.levels, booster.after.ceiling) == ((1.0, 2.0), None)


@pytest.mark.parametrize(("change", "level"), [(0.01, 2), (0.16, 1.25), (0.8, 0.25)])
def test_the_more_that_every_tensor_changes_the_lower_the_level(change, level):
    _, booster = boost(STEEP, STEEP, Boost(levels=(2.0,)), change=change)
    assert booster.after.levels == (level,)


def test_the_growing_deltas_of_a_warm_up_set_no_ceiling():
    state = after_rates([0.1, 0.3, 0.29, 0.7, 1.5, 3.1])
    assert (state.levels, state.ceiling) == ((2.0,), None)


@pytest.mark.parametrize(("rate", "ceiling"), [(3.0, None), (5.0, 0.51)])
def test_deltas_that_grow_without_a_gain_lower_the_flattening_at_last(rate, ceiling):
    _, booster = boost(STEEP, STEEP, Boost(levels=(1.0,), peak=10.0, calm=1.0), rate=rate)
    assert booster.after.ceiling == ceiling
