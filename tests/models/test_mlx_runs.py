"""Compiled MLX steps, in real runs."""

import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
from mlx import nn

import gradientmail as gm


def constant():
    return nn.Linear(1, 1, bias=False).update({"weight": mx.zeros((1, 1))})


def output(model):
    return model(mx.ones(1)).item()


def test_a_compiled_step_goes_on_from_each_commit(run):
    model = constant()

    def add_one():
        model.weight = model.weight + 1

    step = mx.compile(add_one, inputs=model.state, outputs=model.state)
    outer = {"outer_lr": 0.5, "outer_momentum": 0}
    with run.join(model, sync_every=2, fragments=1, overlap_steps=0, **outer) as session:
        for _ in range(6):
            step()
            session.step(samples=1)
        assert output(model) == 3


def test_stepping_the_session_inside_the_compiled_function_is_refused(run):
    model = constant()
    session = run.join(model)

    def add_one():
        model.weight = model.weight + 1
        session.step(samples=1)

    with pytest.raises(gm.GradientMailError, match="after the compiled function"), session:
        mx.compile(add_one, inputs=model.state, outputs=model.state)()


def test_a_second_session_on_a_model_ends_the_first(tmp_path):
    first = gm.Session(model := nn.Linear(2, 2), mailbox=tmp_path)
    gm.Session(model, mailbox=tmp_path).close()

    with pytest.raises(gm.errors.ConfigurationError, match="took its model"):
        first.step()
