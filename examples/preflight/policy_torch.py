"""The policy and its losses in torch."""

import torch
from rollouts import ACTIONS, FEATURES, WEIGHT


def policy():
    model = torch.nn.Linear(FEATURES, ACTIONS, bias=False)
    model.load_state_dict({"weight": torch.from_numpy(WEIGHT)})
    return model


def log_probability(model, batch):
    return model(batch["features"]).log_softmax(-1).gather(-1, batch["actions"][..., None])[..., 0]


def masked_mean(values, batch):
    return (values * batch["mask"]).sum() / batch["mask"].sum()


def importance_sampling(model, batch, advantage):
    ratio = torch.exp(log_probability(model, batch) - batch["old"])
    return -masked_mean(ratio * advantage, batch)


def grpo(model, batch):
    centred = batch["rewards"] - batch["rewards"].mean(1, keepdim=True)
    return importance_sampling(model, batch, centred.flatten()[batch["sequence"]])


def distillation(model, batch):
    return importance_sampling(model, batch, batch["teacher"] - batch["old"])


def reverse_kl(model, batch, clip=None):
    """The sampled reverse KL. With ``clip``, it has importance weights of at most that."""
    logp = log_probability(model, batch)
    weights = 1.0 if clip is None else torch.exp(logp - batch["old"]).clamp(max=clip)
    return masked_mean((weights * (logp - batch["teacher"])).detach() * logp, batch)
