"""JAX, through its example plugin, trains one model with torch and MLX."""

import functools

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
import torch

import gradientmail as gm
import gradientmail_jax
import gradientmail_mlx
import gradientmail_torch
from gradientmail import inspection
from gradientmail.adapters import adapt
from gradientmail.preflight import Preflight, PreflightError
from support.runs import POLL, committed_steps, in_parallel, records

STEPS, RATE = 48, 0.2
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 3)).astype(np.float32)
TRUTH = RANDOM.normal(size=(3, 3)).astype(np.float32)


def shard(feature):
    """Data with one feature only, so that no learner can find the truth alone."""
    x = X * np.eye(3, dtype=np.float32)[feature]
    return {"x": x, "y": x @ TRUTH.T}


def loss(model, batch):
    return ((model(batch["x"]) - batch["y"]) ** 2).sum(1).mean()


def with_torch(data):
    model, batch = torch.nn.Linear(3, 3, bias=False), jax.tree.map(torch.from_numpy, data)

    def step():
        (slope,) = torch.autograd.grad(loss(model, batch), model.weight)
        model.weight.data -= RATE * slope

    return adapt(model), gradientmail_torch.gradients(loss), step


def with_mlx(data):
    model, optimizer = mlx.nn.Linear(3, 3, bias=False), mlx.optimizers.SGD(RATE)

    def step():
        batch = jax.tree.map(mx.array, data)
        optimizer.update(model, mlx.nn.value_and_grad(model, loss)(model, batch)[1])
        mx.eval(model.parameters())

    return adapt(model), gradientmail_mlx.gradients(loss), step


def with_jax(data, axes=(1, 0)):
    parameters = gradientmail_jax.Parameters({"kernel": jnp.zeros((3, 3))})

    def jax_loss(tree, batch):
        return loss(lambda x: x @ tree["kernel"], batch)

    @jax.jit
    def descend(tree):
        return {"kernel": tree["kernel"] - RATE * jax.grad(jax_loss)(tree, data)["kernel"]}

    def step():
        parameters.tree = descend(parameters.tree)

    rules = {"rename": {"kernel": "weight"}, "transpose": {"kernel": axes}}
    adapter = gradientmail_jax.JaxAdapter(parameters, **rules)
    return adapter, gradientmail_jax.gradients(jax_loss), step


def test_jax_torch_and_mlx_pass_one_preflight_and_learn_what_none_could_alone(tmp_path):
    algorithm = gm.DiLoCo(sync_every=4, fragments=1, overlap_steps=0, outer_lr=2, outer_momentum=0)
    ended = {}

    def learn(build, feature):
        adapter, evaluate, step = build(shard(feature))
        with gm.Session(
            adapter,
            mailbox=tmp_path,
            algorithm=algorithm,
            learner_id=adapter.framework,
            poll_interval=POLL,
            preflight=Preflight(evaluate, {"x": X, "y": X @ TRUTH.T}),
        ) as session:
            session.wait_for(3, timeout=120)
            for _ in range(STEPS):
                step()
                session.step()
        ended[adapter.framework] = adapter.snapshot(["weight"])["weight"]

    builds = enumerate((with_jax, with_torch, with_mlx))
    in_parallel(*(functools.partial(learn, build, feature) for feature, build in builds))

    assert ended["jax"] == ended["torch"] == ended["mlx"]
    np.testing.assert_allclose(ended["jax"].to_numpy(), TRUTH, atol=0.01)
    assert [committed_steps(records(tmp_path), name) for name in ended] == [STEPS] * 3
    assert inspection.verify(tmp_path).ok

    untransposed, evaluate, _ = with_jax(shard(0), axes=(0, 1))
    with pytest.raises(PreflightError, match="'weight'"):
        gm.Session(untransposed, mailbox=tmp_path, preflight=Preflight(evaluate))
