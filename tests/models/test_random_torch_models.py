"""Random models with every kind of state, held to one rule.

A lone learner computes what it would without a session, apart from the outer step, and ``gm.load``
gives a model that computes what the learners' did.
"""

import itertools
import math
import random

import pytest

pytest.importorskip("torch")

import torch

import gradientmail as gm
from gradientmail import inspection
from support.runs import wait_until
from support.torch_parts import PARTS, Stack

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.ao.quantization is deprecated"),
    pytest.mark.usefixtures("torch_step"),
]


def built(seed, weights):
    torch.manual_seed(weights)
    return Stack(seed)


def trained_weights(model):
    specs = model.adapter().schema().parameters
    return [model.get_parameter(spec.name) for spec in specs if spec.role == "trainable"]


def state(model):
    """The whole state dict, in a form that compares exactly."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.tolist() if isinstance(value, torch.Tensor) else value

    return plain(model.state_dict())


def loaded(seed, run, **arguments):
    model = built(seed, weights=99)
    gm.load(model.adapter(), run.folder, **arguments)
    return model


def drawn_settings(seed):
    draw = random.Random(seed)
    return {
        "sync_every": draw.choice([3, 4, 6]),
        "fragments": draw.choice([1, 2, 3]),
        # Rounds stay open while the learner goes on, but never for long.
        "overlap_steps": draw.choice([1, 2]),
        "outer_momentum": draw.choice([0.0, 0.5]),
    }


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_a_lone_learner_computes_what_it_would_alone_and_loading_gives_its_model(run, seed):
    model, alone, settings = built(seed, 0), built(seed, 0), drawn_settings(seed)
    pairs = list(zip(trained_weights(model), trained_weights(alone), strict=True))

    def take_the_outer_step():
        for ours, theirs in pairs:
            if not settings["outer_momentum"]:
                torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
            theirs.data.copy_(ours)

    with run.join(model.adapter(), **settings) as session:
        for step in range(20):
            assert model.learn(step) == alone.learn(step)
            session.step()
            if step == 12:
                with session.committed() as commit:
                    assert state(loaded(seed, run, round=commit.round)) == state(model)
            take_the_outer_step()
            assert state(model) == state(alone)
    take_the_outer_step()

    assert len(run.rounds_of(1)) >= 3
    assert state(loaded(seed, run)) == state(model) == state(alone)
    assert torch.equal(loaded(seed, run).outputs(), alone.outputs())
    # The model has changed roles and shapes on the way, and may still join again.
    model.requires_grad_(False)
    for weight, _ in pairs:
        weight.requires_grad_(True)
    run.join(model.adapter(), **settings).close()
    assert state(model) == state(alone)


@pytest.mark.parametrize("seed", range(0, len(PARTS), 4))
def test_loading_gives_a_model_that_computes_what_two_learners_did(run, seed):
    first, second = built(seed, 1), built(seed, 2)
    settings = drawn_settings(seed) | {"overlap_steps": None, "outer_momentum": 0.0}
    with (
        run.join(first.adapter(), "first", quorum_size=2, **settings) as one,
        run.join(second.adapter(), "second", quorum_size=2, **settings) as other,
    ):
        one.wait_for(learners=2)
        steps = itertools.count()

        def both_step():
            step = next(steps)
            assert math.isfinite(first.learn(step, data_seed=1) + second.learn(step, data_seed=2))
            one.step()
            other.step()

        wait_until(lambda: len(run.rounds_of(2)) >= 6, meanwhile=both_step)
        before = first.outputs(), second.outputs()

    result = loaded(seed, run)
    assert state(result) == state(first)
    assert inspection.verify(run.folder).problems == ()
    # It is about as near to each learner as they were to each other.
    for outputs in before:
        assert (result.outputs() - outputs).abs().max() < 0.1 + 2 * (
            before[0] - before[1]
        ).abs().max()
