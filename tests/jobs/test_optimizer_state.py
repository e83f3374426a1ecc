"""A learner that is sent SIGTERM, and its replacement. As a script, this is that learner."""

import itertools
import json
import sys

import pytest

import gradientmail as gm
from support.runs import wait_until


def torch_learner():
    import torch

    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())

    def learn():
        model.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

    def moments():
        return [{k: v.tolist() for k, v in one.items()} for one in optimizer.state.values()]

    return model, optimizer, learn, moments


def mlx_learner():
    import mlx.core as mx
    from mlx import nn, optimizers, utils

    model, optimizer = nn.Linear(4, 2), optimizers.AdamW(1e-3)
    gradient = nn.value_and_grad(model, lambda x: model(x).square().mean())

    def learn():
        optimizer.update(model, gradient(mx.random.normal((8, 4)))[1])
        mx.eval(model.parameters(), optimizer.state)

    def moments():
        return {name: array.tolist() for name, array in utils.tree_flatten(optimizer.state)}

    return model, optimizer, learn, moments


LEARNERS = {"torch": torch_learner, "mlx": mlx_learner}


def join(model, optimizer, mailbox):
    return gm.Session(model, mailbox=mailbox, learner_id="spot", optimizer=optimizer)


@pytest.mark.parametrize("framework", LEARNERS)
def test_a_replacement_after_sigterm_has_the_very_same_moments(start, moto_url, framework):
    pytest.importorskip(framework)
    first = start(__file__, framework, moto_url)
    model, optimizer, _, moments = LEARNERS[framework]()
    wait_until(lambda: "training\n" in first.output or first.popen.poll() is not None, 200)
    first.popen.terminate()
    last_words = json.loads(first.finish(143).splitlines()[-1])
    assert moments() != last_words
    with join(model, optimizer, moto_url):
        assert moments() == last_words


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_trainers_wrapper_shares_its_state_with_a_plain_optimizer(tmp_path, library):
    module = pytest.importorskip(library)
    model, optimizer, learn, moments = torch_learner()
    if library == "accelerate":
        wrapper = module.Accelerator(cpu=True).prepare(optimizer)
    else:
        wrapper = module.pytorch.core.optimizer.LightningOptimizer(optimizer)
    assert wrapper is not optimizer
    with join(model, [wrapper], tmp_path) as session:
        learn()
        session.step()
    model, optimizer, _, restored = torch_learner()
    with join(model, optimizer, tmp_path):
        assert restored() == moments() != []


if __name__ == "__main__":
    model, optimizer, learn, moments = LEARNERS[sys.argv[1]]()
    try:
        with join(model, optimizer, sys.argv[2]) as session:
            for step in itertools.count():
                learn()
                session.step()
                if step == 20:
                    print("training", flush=True)
    finally:
        print(json.dumps(moments()))
