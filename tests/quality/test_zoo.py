"""With nothing set, a fleet is never clearly worse than one of its machines alone."""

import dataclasses
import functools
import logging

import pytest

import gradientmail as gm
from gradientmail.testing import Faults
from gradientmail.testing.simulation.models import job_of, train_together
from support.zoo import PRUNED, ZOO, adam

STEPS = 300
STEP_SECONDS = 0.5
# Clearly worse is an error of over this factor times the lone machine's, plus the floor.
FACTOR, FLOOR = 1.5, 1e-4

pytestmark = pytest.mark.simulation


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "gradientmail")


@functools.cache
def error_alone(name):
    model, training = ZOO[name].trainee(0, STEPS)
    list(training)
    return ZOO[name].error(model)


def trained_together(name, learners, late):
    """The run's model. On a late link, a commit takes about 10 steps, and for every fourth 25."""
    latencies = [0.02] * learners
    if late:
        latencies = [2.0 if number % 4 == 1 else 0.6 for number in range(learners)]
    trainees = [ZOO[name].trainee(number, STEPS) for number in range(learners)]
    links = [Faults(latency=latency, jitter=latency) for latency in latencies]
    mailbox = train_together(job_of(gm.Auto()), trainees, links, STEPS, STEP_SECONDS)
    model, _ = ZOO[name].trainee(0, STEPS)
    gm.load(model, mailbox)
    return model


@pytest.mark.parametrize("late", [False, True], ids=["on time", "late"])
@pytest.mark.parametrize("learners", [1, 2, 4, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ZOO)
def test_a_fleet_is_not_clearly_worse_than_one_of_its_machines(name, learners, late):
    assert error_alone(name) < 0.5, "the problem is not being learned"

    error = ZOO[name].error(trained_together(name, learners, late))

    assert error < FACTOR * error_alone(name) + FLOOR


@pytest.mark.parametrize("learners", [2, 4, 16])
@pytest.mark.parametrize("rate", [0.01, 0.03])
def test_a_short_job_that_changes_its_adapter_quickly_comes_to_no_harm(rate, learners):
    problem, steps = dataclasses.replace(ZOO["adapter"], optimizer=adam(rate)), 50
    model, training = problem.trainee(0, steps)
    list(training)
    alone = problem.error(model)

    job = job_of(gm.Auto(), gm.Budget(steps=steps * learners))
    trainees = [problem.trainee(number, steps) for number in range(learners)]
    links = [Faults(latency=0.02, jitter=0.02)] * learners
    gm.load(model, train_together(job, trainees, links, steps, STEP_SECONDS))

    assert problem.error(model) < FACTOR * alone + FLOOR


@pytest.mark.parametrize("name", ["momentum", "recurrent", "rare words"])
def test_a_lone_learner_ends_where_it_would_have_without_a_session(name):
    error = ZOO[name].error(trained_together(name, learners=1, late=False))
    assert error == pytest.approx(error_alone(name), rel=0.01, abs=1e-10)


def test_pruned_weights_stay_zero():
    weight = trained_together("masked", learners=4, late=False).weight
    assert weight[PRUNED].all() and not weight[~PRUNED].any()
