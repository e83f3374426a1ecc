"""What a round makes of fresh, stale and parting deltas."""

import itertools

import numpy as np
import pytest

from gradientmail.algorithms import DiLoCo
from gradientmail.algorithms.outer import OuterStep
from gradientmail.algorithms.policy import Work, plan_round

SETTINGS = DiLoCo(sync_every=10)
WHOLE = OuterStep(optimizer="nesterov", lr=1.0, momentum=0.5)


def work(learner, steps=10, age=0.0, rivals="", **fields):
    fields = {"samples": steps, "codec": "fp32", **fields}
    return Work(learner=learner, steps=steps, age=age, rivals=set(rivals), **fields)


def pulls(plan):
    return [plan.pull * weight / sum(plan.weights) for weight in plan.weights]


def test_a_punctual_round_of_the_whole_fleet_is_the_weighted_mean_with_the_outer_step():
    plan = plan_round([work("a", 300), work("b", 7), work("c", 0)], SETTINGS, set("abc"))

    assert (plan.weights, plan.scales, plan.step) == ((300, 7, 0), (1, 1, 1), WHOLE)


def test_a_round_that_lacks_a_minority_is_whole():
    assert plan_round([work("a"), work("b")], SETTINGS, set("abc")).step == WHOLE


@pytest.mark.parametrize(("age", "pull"), [(1, 1 / 8), (2, 1 / 18), (9, 1 / 200)])
def test_a_stale_delta_pulls_less_and_gains_nothing_from_the_steps_that_its_delay_added(age, pull):
    plan = plan_round([work("a"), work("b", 10 * (1 + age), age, "a")], SETTINGS, set("a"))

    assert pulls(plan) == pytest.approx([1 - pull, pull])
    assert (plan.weights[0], plan.step) == (10, WHOLE)


def test_a_stale_delta_alone_takes_a_small_plain_step():
    plan = plan_round([work("b", age=3, rivals="a", absolute=True)], SETTINGS)

    assert plan.step == OuterStep(optimizer="nesterov", lr=1 / 32, momentum=0.0)


@pytest.mark.parametrize("parting", [False, True])
def test_two_deltas_in_separate_rounds_average(parting):
    first = plan_round([work("a", parting=parting)], SETTINGS, set("ab"))
    second = plan_round([work("b", 10, first.pull, "a", parting=parting)], SETTINGS, set("b"))

    assert first.step == second.step == OuterStep(optimizer="nesterov", lr=0.5, momentum=0.0)


def test_a_merge_without_weights_gets_stale_deltas_shortened():
    plan = plan_round([work("a"), work("b", age=1, rivals="a")], DiLoCo(merge="median"))

    assert (plan.weights, plan.scales) == ((1, 1), (1, 0.25))


def descent(lateness, phases, rounds=150):
    """The last errors on quadratics of every steepness, if learner ``i`` is always so late."""
    removed = np.linspace(0.1, 1, 10)
    errors, velocity, past, sent = np.ones(10), np.zeros(10), [], {}
    timely = {str(i) for i, late in enumerate(lateness) if late <= 1}
    for now in range(rounds):
        for i, late in enumerate(lateness):
            if i not in sent and now >= phases[i]:
                sent[i] = (now, errors * (1 - (1 - removed) ** (1 + late)))
        arrived = {i: sent.pop(i) for i in list(sent) if sent[i][0] + lateness[i] == now}
        past.append((0.0, set()))
        if not arrived:
            continue
        deltas = []
        for i, (then, _) in arrived.items():
            age = sum(pull for pull, _ in past[then:])
            rivals = set().union(*(names for _, names in past[then:]))
            deltas.append(work(str(i), 10 * (1 + lateness[i]), age, rivals))
        plan = plan_round(deltas, SETTINGS, timely)
        past[-1] = (plan.pull, {delta.learner for delta in deltas})
        merged = np.average([values for _, values in arrived.values()], 0, plan.weights)
        if plan.step.momentum:
            velocity = plan.step.momentum * velocity + merged
        errors = errors - plan.step.lr * (merged + plan.step.momentum * velocity)
    return np.abs(errors).max()


@pytest.mark.parametrize("learners", [2, 3, 4, 5, 16])
def test_any_mix_of_late_learners_converges(learners):
    chance = np.random.default_rng(learners)
    mixes = [[0] + [late] * (learners - 1) for late in (1, 2, 3)]
    mixes += [[late] * learners for late in (1, 2, 3)]
    mixes += chance.choice([0, 1, 1, 2, 3, 6], (30, learners)).tolist()

    for lateness, staggered in itertools.product(mixes, (False, True)):
        phases = chance.integers(0, 4, learners) * staggered
        assert descent(lateness, phases) < 0.01, (lateness, phases)
