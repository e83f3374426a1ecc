import pytest
import torch
from torch import nn, optim

import gradientmail as gm
from gradientmail.errors import ConfigurationError
from gradientmail.mailbox.memory import MemoryMailbox


def net(dtype=torch.float32):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2))
    return model.to(dtype, memory_format=torch.channels_last)


def learn(model, optimizers, steps=1):
    for _ in range(steps):
        model.zero_grad()
        model(torch.ones(1, 2, 2, 2, dtype=model[0].bias.dtype)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def join(model, optimizer, mailbox):
    return gm.Session(model, mailbox=mailbox, learner_id="solo", optimizer=optimizer)


def saved(model, *optimizers):
    with join(model, optimizers, mailbox := MemoryMailbox()) as session:
        learn(model, optimizers, steps=3)
        session.step()
    return mailbox


BUILDS = {
    "adamw": lambda m: [optim.AdamW(m.parameters(), amsgrad=True)],
    "fused": lambda m: [optim.AdamW(m.parameters(), fused=True)],
    "sgd": lambda m: [optim.SGD(m.parameters(), lr=0.1, momentum=0.9)],
    "adagrad": lambda m: [optim.Adagrad(m.parameters())],
    "adafactor": lambda m: [optim.Adafactor(m.parameters())],
    "two that overlap": lambda m: [optim.NAdam(m.parameters()), optim.RMSprop(m[2].parameters())],
}


@pytest.mark.parametrize(
    ("build", "dtype"), [*((one, torch.float32) for one in BUILDS), ("adamw", torch.bfloat16)]
)
def test_a_replacement_takes_the_very_steps_that_its_predecessor_would_have(build, dtype):
    old, new = net(dtype), net(dtype)
    theirs, ours = BUILDS[build](old), BUILDS[build](new)
    join(new, ours, saved(old, *theirs)).close()
    learn(old, theirs, steps=2)
    learn(new, ours, steps=2)
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    for one, other in zip(ours, theirs, strict=True):
        states = one.state_dict()["state"], other.state_dict()["state"]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_state_follows_names_and_the_groups_and_the_schedule_stay_the_users():
    old, new = net(), net()
    mailbox = saved(old, theirs := optim.AdamW(old.parameters(), lr=0.1))
    groups = [{"params": new[2].parameters()}, {"params": new[0].parameters(), "betas": (0.5, 0.5)}]
    ours = optim.AdamW(groups, lr=0.4)
    optim.lr_scheduler.LinearLR(ours, start_factor=0.5)
    held = ours.param_groups[1]
    join(new, ours, mailbox).close()
    assert ours.param_groups[1] is held
    assert (held["lr"], held["betas"]) == (0.2, (0.5, 0.5))
    for one, other in zip(new.parameters(), old.parameters(), strict=True):
        assert torch.equal(ours.state[one]["exp_avg"], theirs.state[other]["exp_avg"])


@pytest.mark.parametrize(
    ("build", "dtype", "words"),
    [
        ("sgd", torch.float32, "SGD with momentum on"),
        ("adamw", torch.float32, "AdamW with amsgrad on"),
        ("fused", torch.bfloat16, "AdamW on torch.bfloat16"),
    ],
)
def test_a_state_that_does_not_fit_is_left_out_with_a_warning(caplog, build, dtype, words):
    old, new = net(), net(dtype)
    (ours,) = BUILDS[build](new)
    join(new, ours, saved(old, optim.AdamW(old.parameters()))).close()
    assert not ours.state
    assert "that of AdamW on torch.float32" in caplog.text
    assert f"here there is {words}" in caplog.text


def test_a_state_of_other_things_than_tensors_and_numbers_costs_a_warning(caplog):
    optimizer = optim.SGD((model := net()).parameters())
    optimizer.state[model[0].bias]["history"] = [torch.ones(1)]
    saved(model, optimizer)
    assert "'history' of '0.bias' is a list" in caplog.text


def test_what_is_not_this_models_optimizer_is_refused():
    with pytest.raises(ConfigurationError, match="none of the model's tensors"):
        join(net(), optim.AdamW(net().parameters()), MemoryMailbox())
    with pytest.raises(ConfigurationError, match="not a str"):
        join(net(), "adamw", MemoryMailbox())
