"""The policy and its losses, ported to MLX."""

import mlx.core as mx
from mlx import nn
from rollouts import ACTIONS, FEATURES


def policy():
    """Its weights are random: a check lends it the reference's."""
    return nn.Linear(FEATURES, ACTIONS, bias=False)


def importance_sampling(model, batch, advantage):
    logp = -nn.losses.cross_entropy(model(batch["features"]), batch["actions"])
    return -mx.sum(mx.exp(logp - batch["old"]) * advantage * batch["mask"]) / mx.sum(batch["mask"])


def grpo(model, batch):
    centred = batch["rewards"] - mx.mean(batch["rewards"], axis=1, keepdims=True)
    return importance_sampling(model, batch, centred.reshape(-1)[batch["sequence"]])


def distillation(model, batch):
    return importance_sampling(model, batch, batch["teacher"] - batch["old"])
