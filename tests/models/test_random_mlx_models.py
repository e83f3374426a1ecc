"""The rule of ``test_random_torch_models``, for the kinds of state that MLX has."""

import random

import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map

import gradientmail as gm
from gradientmail.errors import ConfigurationError
from gradientmail_mlx import MlxAdapter

pytestmark = pytest.mark.usefixtures("mlx_step")

WIDTH = 6


class Part(nn.Module):
    options = ()

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def __call__(self, x):
        return self.inner(x)

    def after_step(self, step):
        pass


class Normalized(Part):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm(WIDTH, momentum=0.5)

    def __call__(self, x):
        return self.norm(self.inner(x))


class Router(Part):
    """A bias that sums up, a mask with minus infinity, and a pointer that wraps."""

    options = (("buffers", "bias"), ("buffers", "mask"), ("buffers", "pointer"))

    def __init__(self):
        super().__init__()
        self.bias = mx.zeros(WIDTH, mx.bfloat16)
        self.mask = mx.zeros(WIDTH)
        self.pointer = mx.array(0)
        self.freeze(recurse=False)

    def __call__(self, x):
        return mx.softmax(self.inner(x) + self.bias + self.mask, axis=-1)

    def after_step(self, step):
        self.bias = self.bias + 0.01 * mx.sign(self.inner.bias).astype(mx.bfloat16)
        self.pointer = (self.pointer + 1) % WIDTH
        self.mask = mx.where(mx.arange(WIDTH) == self.pointer, -mx.inf, 0.0)


class Bank(Part):
    options = (("buffers", "rows"),)

    def __init__(self):
        super().__init__()
        self.rows = mx.zeros((0, WIDTH))
        self.freeze(recurse=False)

    def __call__(self, x):
        return self.inner(x) + self.rows.sum(0) / 10

    def after_step(self, step):
        self.rows = mx.concatenate([self.rows, self.inner.bias[None]])


class Taught(Part):
    options = (("buffers", "teacher.*"),)

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(WIDTH, WIDTH).update(self.inner.parameters()).freeze()

    def __call__(self, x):
        return self.inner(x) + self.teacher(x)

    def after_step(self, step):
        pair = self.teacher.parameters(), self.inner.parameters()
        self.teacher.update(tree_map(lambda slow, fast: 0.8 * slow + 0.2 * fast, *pair))


class Targeted(Taught):
    """A target network, which takes the very arrays of the other now and then."""

    def after_step(self, step):
        if step % 2:
            self.teacher.update(self.inner.parameters())


class Toggled(Part):
    def after_step(self, step):
        self.inner.unfreeze().freeze(keys=["weight", "bias"][step % 2])


class Thawing(Part):
    options = (("trainable", "inner.*"),)

    def __init__(self):
        super().__init__()
        self.inner.freeze()

    def after_step(self, step):
        if step == 6:
            self.inner.unfreeze()


class Fourier(Part):
    def __init__(self):
        super().__init__()
        self.filter = mx.random.normal((WIDTH,)) + 1j * mx.random.normal((WIDTH,))

    def __call__(self, x):
        return mx.real(mx.fft.ifft(mx.fft.fft(self.inner(x).astype(mx.complex64)) * self.filter))


PARTS = (Normalized, Router, Bank, Taught, Targeted, Toggled, Thawing, Fourier)


class Stack(nn.Module):
    def __init__(self, seed, weights):
        super().__init__()
        mx.random.seed(weights)
        kinds = [PARTS[seed % len(PARTS)], *random.Random(seed).choices(PARTS, k=3)]
        self.parts = [kind() for kind in kinds]
        self.head = nn.Linear(WIDTH, 1)

    def __call__(self, x):
        for part in self.parts:
            x = mx.tanh(part(x))
        return self.head(x)

    def adapter(self):
        options = {}
        for index, part in enumerate(self.parts):
            for option, pattern in part.options:
                options.setdefault(option, []).append(f"parts.{index}.{pattern}")
        return MlxAdapter(self, **options)

    def learn(self, step):
        x = mx.random.normal((16, WIDTH), key=mx.random.key(step))
        differentiated = nn.value_and_grad(self, lambda: mx.square(self(x) - x[:, :1]).mean())
        loss, gradients = differentiated()
        optimizers.SGD(0.1).update(self, gradients)
        for part in self.parts:
            part.after_step(step)
        mx.eval(self.parameters())
        return loss.item()

    def listed(self):
        return {name: array.tolist() for name, array in tree_flatten(self.parameters())}


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_a_lone_learner_computes_what_it_would_alone_and_loading_gives_its_model(run, seed):
    model, alone, fresh = Stack(seed, 0), Stack(seed, 0), Stack(seed, 1)
    adapter, draw = model.adapter(), random.Random(seed)
    trained = {spec.name for spec in adapter.schema().parameters if spec.role == "trainable"}
    momentum = seed % 2 / 2

    def take_the_outer_step():
        theirs = dict(tree_flatten(alone.parameters()))
        ours = [(n, mx.array(a)) for n, a in tree_flatten(model.parameters()) if n in trained]
        for name, array in ours if not momentum else ():
            np.testing.assert_allclose(array, theirs[name], atol=1e-5)
        alone.load_weights(ours, strict=False)

    settings = {"fragments": draw.choice([1, 2, 3]), "overlap_steps": draw.choice([1, 2])}
    with run.join(adapter, outer_momentum=momentum, **settings) as session:
        for step in range(16):
            assert model.learn(step) == alone.learn(step)
            session.step()
            take_the_outer_step()
            assert model.listed() == alone.listed()
    take_the_outer_step()

    gm.load(fresh.adapter(), run.folder)
    assert len(run.rounds_of(1)) >= 3
    assert fresh.listed() == model.listed() == alone.listed()
    x = mx.ones((2, WIDTH))
    assert fresh.eval()(x).tolist() == alone.eval()(x).tolist()


def test_a_teacher_that_nobody_named_is_noticed(run):
    model = Taught()
    with pytest.raises(ConfigurationError, match=r"'teacher\.bias'.*buffers"), run.join(model) as s:
        model.inner.bias += 1
        model.after_step(0)
        s.step()


def test_an_optimizer_of_complex_weights_is_kept(run):
    model, left, restored = Fourier(), optimizers.SGD(0.1, 0.9), optimizers.SGD(0.1, 0.9)
    with gm.Session(model, mailbox=run.folder, learner_id="a", optimizer=left) as session:
        left.update(model, model.trainable_parameters())
        session.step()
    gm.Session(Fourier(), mailbox=run.folder, learner_id="a", optimizer=restored).close()
    assert restored.state["filter"]["v"].tolist() == left.state["filter"]["v"].tolist()
