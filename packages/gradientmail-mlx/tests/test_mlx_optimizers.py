import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

import gradientmail as gm
from gradientmail.errors import ConfigurationError
from gradientmail.mailbox.memory import MemoryMailbox


def net(dtype=mx.float32):
    model = nn.Sequential(nn.Linear(2, 3), nn.Identity(), nn.Linear(3, 2), nn.Identity())
    model.set_dtype(dtype)
    return model


def learn(model, optimizer):
    x = mx.ones((1, 2), model.layers[0].bias.dtype)
    optimizer.update(model, nn.value_and_grad(model, lambda: model(x).square().sum())()[1])


def join(model, optimizer, mailbox):
    return gm.Session(model, mailbox=mailbox, learner_id="solo", optimizer=optimizer)


def saved(model, optimizer):
    with join(model, optimizer, mailbox := MemoryMailbox()) as session:
        for _ in range(3):
            learn(model, optimizer)
        session.step()
    return mailbox


def values(tree):
    return {name: (array.dtype, array.tolist()) for name, array in tree_flatten(tree)}


BUILDS = {
    "adamw": lambda: optim.AdamW(optim.cosine_decay(0.1, 10), bias_correction=True),
    "adafactor": lambda: optim.Adafactor(),
    "multi": lambda: optim.MultiOptimizer(
        [optim.Lion(0.01), optim.Adam(0.1)], [lambda path, _: "bias" in path]
    ),
}


@pytest.mark.parametrize(
    ("build", "dtype"), [*((one, mx.float32) for one in BUILDS), ("adamw", mx.bfloat16)]
)
def test_a_replacement_takes_the_very_steps_that_its_predecessor_would_have(build, dtype):
    old, new, theirs, ours = net(dtype), net(dtype), BUILDS[build](), BUILDS[build]()
    join(new, ours, saved(old, theirs)).close()
    learn(new, ours)
    learn(old, theirs)
    assert values(ours.state) == values(theirs.state)
    assert values(new.parameters()) == values(old.parameters())


def test_the_learning_rate_stays_and_so_does_the_dict_that_a_compiled_step_holds():
    mailbox = saved(net(), optim.Adam(0.125))
    held = (ours := optim.Adam(0.5)).state
    join(net(), ours, mailbox).close()
    assert ours.state is held
    assert (ours.learning_rate.item(), ours.step.item()) == (0.5, 3)


def test_another_kind_of_optimizer_starts_afresh_with_a_warning(caplog):
    join(net(), ours := optim.Lion(0.1), saved(net(), optim.Adam(0.1))).close()
    assert set(ours.state) == {"step", "learning_rate"}
    assert "that of MLX's Adam on" in caplog.text
    assert "here there is MLX's Lion" in caplog.text


def test_what_is_no_optimizer_is_refused():
    with pytest.raises(ConfigurationError, match="not a str"):
        join(net(), "adamw", MemoryMailbox())
